"""Training: from a step's scored groups to the next version of the policy.

Start with `updater`: `Updater.compute_gradient` and then `Updater.apply_gradient` are one training step.

To add a loss, either write a function and name it in the run file, as `use = "losses.py:my_loss"` under
`[loss]`, or add a built-in one. The docstring of `losses` gives the steps for both.

| Module | Job |
|---|---|
| `updater` | keeps the optimizer at the ledger's last step, and makes the next version |
| `losses` | the per-token formulas of the built-in losses, and how to add one |
| `custom_loss` | calls and checks a loss function that the run file names |
| `examples` | turns a scored group into the sequences of a training pass, with their advantages |
| `objective` | advantages, the KL and entropy terms, and how a loss is averaged |
| `loss_metrics` | measures `loss`, `kl` and `clip_fraction` during a training pass |
| `one_pass` | the gradient at the version that sampled, from the forward pass that verifies each group |
| `gradient` | the gradient of a whole batch at the current version, with importance ratios |
| `reference` | the reference policy, version 0, for the KL term |
| `exchange` | sums the gradients of several trainers |
| `optimizer` | AdamW on float32 master weights |
| `backend` | hides whether the tensors are on one device or sharded over ranks |
| `checkpoint` | saves and loads the optimizer, and decides when to save it |
| `handover` | copies the optimizer from one trainer to another while both train |
| `progress` | stops a run whose gradients are not finite, or vanish |
"""
