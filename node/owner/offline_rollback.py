"""Building a rollback's patch when no trainer is running. Other orders need neither torch nor this module."""

import torch

from ...swarm.broadcast.store import Blob
from ..policy.loading import build_policy, quiet_libraries
from ..policy.versions import Versions
from ..run.folder import Run


def build_rollback_patch(run: Run, step: int) -> Blob:
    """Load the model on the CPU, and store the patch from the run's last version to the weights of `step`."""
    quiet_libraries()
    policy = build_policy(run.manifest.model, torch.device("cpu"), torch.bfloat16)
    return Versions(policy, run).build_rollback_patch(run.state.step, step)
