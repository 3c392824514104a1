"""What each command does. Its flags and its screen are in `rollswarm.cli`, and its Python form in `node.api`.

These modules wire the lower packages together. Start with `join_worker`, the shortest way to start a node,
and then `train`.

| Module | Job |
|---|---|
| `train` | creates or resumes a run, as its owner and first trainer |
| `join_worker` | joins a run as a worker |
| `join_trainer` | joins a run as a further trainer |
| `join_learner` | creates or joins a share run, as a learner |
| `join_relay` | joins a run as a relay |
| `local_workers` | starts and restarts a trainer's local workers |
| `local_worker_main` | the main program of each of those |
| `torchrun` | connects the ranks of a trainer that torchrun started |
| `demo` | runs a small swarm on this machine |
| `init` | writes a starter run file, reward and tasks |
| `estimate` | estimates each role's needs, and refuses a new run that does not fit |
| `check` | samples and scores a few groups, as a dry run |
| `check_lengths` | advises on `sampling.max_tokens`, for `check` |
| `evaluate` | compares two versions on the held-out tasks, or on a whole benchmark |
| `eval_rows` | lists every completion with its rewards, for `eval --output` |
| `serve` | serves a run's newest version through the OpenAI-compatible API |
| `amend` | applies an edited run file to a running run |
| `status` | reads a run's status; parses the TARGET argument |
| `audit` | verifies a run's ledger, versions, rollouts and bans |
| `audit_rollouts` | verifies one step's rollouts, or one ban's evidence, for `audit` |
| `export_rollouts` | writes a run's rollouts to a JSONL or Parquet file |
| `rollout_rows` | turns a step's batch into the rows of that file |
| `swarm_fetcher` | fetches stored data for those commands, when they are given an invite |
| `doctor` | tests whether this machine can join a run |

Two folders recur as parameters. `home` is the node's own, with its key and its runs. `config_folder` is the
one that paths in a run file are relative to. The owner's other commands are in `node.owner`.
"""
