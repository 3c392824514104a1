"""The node: everything about reinforcement learning, from a run file to a committed policy version.

Workers generate rollouts with proofs. Trainers verify and score them, take an optimizer step, and commit it
to a signed ledger, from which every peer gets the new weights. Networking is in `rollswarm.swarm`, and the
mathematics of proofs in `rollswarm.verify`. This module exports the Python API, which `api` defines.

Where to start reading:

| File | Shows |
|---|---|
| node/trainer/step.py | one training step |
| node/trainer/verifier.py | where a rollout is verified, in a pass of its own or within the training pass |
| node/trainer/consensus.py | where a commit enters the ledger |
| node/optim/losses.py | the losses |

The packages, top layer first. Each imports only from lower layers, which pyproject.toml enforces.

| Layer | Package | Job |
|---|---|---|
| 1 | `api` | the Python API |
| 2 | `commands` | what each command does; starts nodes |
| 3 | `trainer` | collects verified rollouts, computes each step with the other trainers, and commits it |
| 3 | `worker` | takes leases, and generates rollouts with their proofs |
| 3 | `learner` | a peer of a share run, which trains its own model and exchanges rollouts |
| 3 | `monitor` | the dashboard's data, alerts, and exports of metrics |
| 4 | `owner` | signs the owner's orders, and gets them committed |
| 4 | `training` | what a trainer and a learner share: loading the model, evaluation, storage |
| 5 | `peer` | what every role needs: a connection, the ledger and the weights |
| 6 | `ranks` | shards one trainer over several devices, with FSDP2 |
| 7 | `planning` | fits a run to a machine's memory |
| 8 | `rollouts` | plans a step's groups, leases them to workers, and checks their proofs |
| 8 | `optim` | losses, gradients, the optimizer and checkpoints |
| 8 | `tasks` | data sets, prompts, rewards and environments |
| 8 | `report` | a run's status and metrics, and what this node is doing |
| 9 | `inference` | generation with transformers, vLLM or MLX, and teacher-forced passes |
| 10 | `policy` | the model: loading, hashing, patching and exporting it |
| 11 | `config` | the run file, and the Python code that it names |
| 11 | `run` | a run's manifest, ledger and folder |
| 12 | `records` | the records that peers exchange and store |
| 12 | `lifecycle` | task supervision, signals, logs and exit statuses |
| 12 | `http_server` | runs an HTTP server on the node's event loop |
| 13 | `recipe` | the settings that every peer of a run shares |
| 13 | `reasoning` | tells a model's reasoning from its final answer |
| 13 | `child_threads` | passes `--threads` on to the processes that run the owner's code |
| 13 | `errors` | the errors that users see as messages |
| 13 | `extras` | errors for optional dependencies that are not installed |
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import NodeError

if TYPE_CHECKING:
    from .api import check, evaluate, export, export_rollouts, init, status, train
    from .config.run_config import RunConfig
    from .tasks.episodes.environment import Environment

__all__ = [
    "Environment",
    "NodeError",
    "RunConfig",
    "check",
    "evaluate",
    "export",
    "export_rollouts",
    "init",
    "status",
    "train",
]

_MODULES = {"Environment": ".tasks.episodes.environment", "RunConfig": ".config.run_config"}
"""Where each exported name is defined, if not in `api`."""


def __getattr__(name: str) -> Any:
    """Import an exported name on first use, so that importing a subpackage does not load the whole API."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, ".api"), __name__), name)
