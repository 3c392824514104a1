"""Benchmarks of what runs learn.

| Module | Job |
|---|---|
| `demo` | measures the demo's time, memory, score and patch sizes |
| `continuing` | measures how much of a trained adapter a new run starts with |
| `curriculum` | counts the rollouts that the bandit saves |
| `curriculum_tiny` | makes the tasks and the model for `curriculum` |
| `delayed` | compares the delayed gradient with the corrected one |
| `sentiment` | compares sentiment against KL with TRL's, on GPT-2 with a reward model |
| `skill` | compares an agent that is rewarded for its task with one rewarded for format |
| `two_trainers` | compares int8 with float32 gradients |
| `ranks` | compares two FSDP2 ranks with one device |
| `sharing` | compares learners that share groups with learners that train alone |
| `sharing_poison` | measures what a dishonest learner can teach the others |
| `sharing_tiny` | makes the tasks and the models for those two |
"""
