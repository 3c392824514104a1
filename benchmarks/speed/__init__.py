"""Benchmarks of throughput, beside TRL and transformers. Start with `owner` and `versus_trl`.

| Module | Job |
|---|---|
| `owner` | measures the CPU time of the owner's machine and of the swarm, beside TRL's GRPOTrainer |
| `versus_trl` | compares the time to a score with TRL's, and runs the other speed benchmarks |
| `parts` | holds each part of that comparison |
| `jobs` | defines the jobs that both sides run |
| `our_side` | runs a job with `rollswarm train` |
| `trusting_trainer` | is `rollswarm train` with verification patched out |
| `trl_side` | runs a job with TRL |
| `trl_process` | is the process in which TRL trains |
| `evaluation` | scores both sides' checkpoints in the same way |
| `timing_reward` | has rewards that leave no group, or half of them, with zero variance |
| `evaluating` | measures how much evaluation beside training slows the steps down |
| `episodes` | compares the bytes and the trainer's CPU time of episodes of 2 and of 20 turns |
| `turns` | measures what caching keys and values saves a worker and the verifier in an episode |
| `generation` | compares the engine with transformers' `generate` |
| `pipeline` | measures throughput with many workers, and with slow ones |
| `proving` | measures what proofs add to generation |
"""
