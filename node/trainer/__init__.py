"""The trainer: it gets verified rollouts from workers, and turns them into committed policy versions.

A run has one trainer or several. Start with `StepRunner.train_step` in `step`, which is one step from end
to end. The loop around it is `Trainer._loop` in `trainer`.

The path of one step:

1. `Leadership.decide` (`rounds`) forms a *round*: one attempt at the step, with a leader, its members, and
   the member that owns each slot. A slot is the place of one group in the batch.
2. `LeaseServer` (`lease_server`) leases our slots to workers, which generate the rollouts and their proofs.
3. **A rollout is verified in `Verifier.verify`** (`verifier`), by a forward pass of the version that sampled
   it. By default that pass is kept for training.
4. `LocalStep.run` (`local_step`) has each group scored as it is verified, and adds it to our gradient.
5. `StepRunner.train_step` (`step`) all-reduces that with the other members'. Meanwhile `StepPipeline`
   (`pipeline`) starts on the next step.
6. The leader takes the optimizer's step. **The step is committed in `Consensus.commit`** (`consensus`),
   which `StepRunner._commit` reaches: a quorum of the trainers signs it, and it enters the ledger.
7. `StateSync.catch_up` (`state_sync`) moves every trainer to the new version. Workers fetch its patch.

| Module | Job |
|---|---|
| `trainer` | builds the parts, and runs the main loop |
| `actions` | chooses the loop's next action, as a pure function |
| `step` | one training step, from rollouts to a commit |
| `pipeline` | starts each step's passes before the step before it is committed |
| `local_step` | verifies, scores and learns from our groups of one step, as they arrive |
| `collector` | fills our slots with verified groups |
| `lease_server` | answers workers' requests for leases, and takes their answers |
| `verifier` | gives each answer a verdict, and bans proven cheats |
| `episodes` | starts and cancels the slots' episodes, and puts their jobs up for lease |
| `turn_verifier` | verifies episodes' turns as they arrive, beside the steps |
| `evaluator` | evaluates versions beside training, and gets their scores into the ledger |
| `eval_queue` | gives an evaluation's jobs to local workers, or to the trainer, in small pieces |
| `drift_tracker` | widens or narrows the tolerances as training changes honest errors |
| `rounds` | who leads a step, who takes part, and who owns each slot |
| `membership` | exchanges heartbeats with the other trainers |
| `consensus` | agrees on each commit with the other trainers, by Paxos |
| `paxos_state` | keeps our Paxos promises on disk |
| `state_sync` | applies committed steps, saves checkpoints, and gets a lost optimizer back |
| `order_handler` | carries out the owner's orders, such as pause, amend and rollback |
| `amendments` | loads the tasks and rewards of an amended recipe |
| `startup` | takes from peers the commits that our folder has lost, before we sign any |
| `fork_check` | stops the trainer if a peer holds another history of the run |
| `name_keeper` | records its peers' names, for dashboards that open later |
| `reporter` | reports on this trainer and its workers to dashboards |
| `step_wait` | times the wait for the next step, for those reports |
"""
