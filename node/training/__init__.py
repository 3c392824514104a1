"""What a trainer and a learner share: the model with its tasks, evaluation, commits, and care of the disk.

Start with `context`, whose `TrainingContext` both of them train. The loops are in `trainer` and `learner`,
and the losses and the optimizer in `optim`.

| Module | Job |
|---|---|
| `context` | a model with its tasks, rewards and prompts, and the calibration of its tolerances |
| `commits` | builds the commit of a step |
| `evaluation` | says when a version is evaluated, and turns its scored tasks into metrics |
| `held_out` | finds the held-out tasks that the run has never trained on |
| `episode_errors` | collects and redacts the errors that ended a step's episodes |
| `reward_retries` | waits out a reward's outage |
| `disk` | what is done about the disk after each commit, using the next two modules |
| `pruning` | deletes old patches and batches to stay within `--max-disk` |
| `storage` | forecasts how large the folder will get |
"""
