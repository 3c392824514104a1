"""Reward functions, the owner's and the built-in ones, and the child process in which they run.

Start with `scorer`, which is what the trainer calls.

| Module | Job |
|---|---|
| `scorer` | scores groups with all of a run's functions, and takes the weighted sum |
| `registry` | finds the function that a setting names, and hashes it |
| `options` | validates the built-ins' options |
| `model_files` | downloads and hashes a reward model |
| `answer_checks` | finds, before launch, the answers that a built-in would misread |
| `runner` | calls one function, and tells a bad completion from an outage when it fails |
| `protocol` | the messages between the trainer and the child |
| `child` | the child's side: loads the functions and answers requests |
| `adapter` | calls a function as TRL or verl would |
| `services` | detects that a function uses a remote service, and that the service is down |
| `builtin` | the built-ins that only read a completion |
| `sandboxed` | the built-ins that run a completion as code |
| `reward_model` | `builtin:reward_model`, which runs a sequence classifier |
| `judge` | `builtin:judge`, which has a model on a server grade by a rubric |
| `judge_prompt` | quotes completions for the judge, and reads its verdicts |
| `judge_client` | sends the judge's requests, with bounded concurrency and retries |

The child imports `protocol` and the modules below it. It must start fast, so they import nothing heavy.
A built-in's own module is imported only if the run uses it.
"""
