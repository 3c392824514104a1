"""The commands with which a run's owner steers it.

Each signs an *order* with the owner's key, and waits until that is committed to the ledger.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...node.config.paths import locate
from ..options import AdmittedRole, Device, RunFile, Target, parse_step

if TYPE_CHECKING:
    from ...node.records import Commit
    from ...node.report.activity import Activity

PeerId = Annotated[
    str, typer.Argument(metavar="PEER", help="The peer's full id, as `rollswarm id` or `status` prints it.")
]
OwnerKey = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The owner's key file. Default: owner.key in the node's folder."),
]


def admit(
    target: Target,
    peer: PeerId,
    role: Annotated[
        AdmittedRole | None,
        typer.Option(
            help="The role to admit the peer to. Admit only trainers that you trust with the run. "
            "Default: trainer, with a warning."
        ),
    ] = None,
    key: OwnerKey = None,
) -> None:
    """Admit a trainer to a run, or a worker to a private run.

    A trainer verifies rollouts, computes gradients and votes on commits, so the owner must admit each one.
    Workers need admitting only if the run file sets `access.private`. Local workers are admitted
    automatically.
    """
    given_role = role or AdmittedRole.TRAINER
    _send_order("admit", target, key, peer=peer, role=given_role.value)
    print(f"Admitted as a {given_role}: {peer}.")
    if role is None:
        print(
            "Warning: without --role, a peer is admitted as a trainer, which may update the weights and "
            "vote. If you meant a worker, `revoke` it, and admit it with --role worker.",
            file=sys.stderr,
        )


def revoke(target: Target, peer: PeerId, key: OwnerKey = None) -> None:
    """Revoke a trainer's or a worker's admission.

    The peer is no longer a trainer, and can no longer take part in a private run. To keep a worker out of a
    public run, use `ban`.
    """
    _send_order("revoke", target, key, peer=peer)
    print(f"Revoked the admission of {peer}.")


def ban(target: Target, peer: PeerId, key: OwnerKey = None) -> None:
    """Ban a peer, so that the run accepts no more work from it.

    Trainers ban a worker themselves once its proofs show that it cheats. This is for any other reason.
    """
    _send_order("ban", target, key, peer=peer)
    print(f"Banned {peer}.")


def unban(target: Target, peer: PeerId, key: OwnerKey = None) -> None:
    """Lift a peer's ban, whether the owner or a trainer made it."""
    _send_order("unban", target, key, peer=peer)
    print(f"Lifted the ban on {peer}.")


def pause(target: Target, key: OwnerKey = None) -> None:
    """Pause training until `rollswarm resume`.

    Every node stays up, and no work is lost. The run stays paused if its trainers restart.
    """
    commit = _send_order("pause", target, key)
    print(f"Paused the run after step {max(commit.step, 0)}. Continue it with `rollswarm resume`.")


def resume(target: Target, key: OwnerKey = None) -> None:
    """Resume a paused run.

    To continue a run whose trainer has stopped or crashed, run the same `rollswarm train` command again.
    """
    commit = _send_order("resume", target, key)
    print(f"Resumed the run after step {max(commit.step, 0)}.")


def rollback(
    target: Target,
    step: Annotated[
        str,
        typer.Argument(
            metavar="STEP", help="The step whose weights to restore, or `best` for the best held-out score."
        ),
    ],
    key: OwnerKey = None,
) -> None:
    """Continue training from an earlier step's weights.

    Those weights are committed as the next step, which counts towards `training.steps`, and the optimizer's
    state is reset. History is kept, so a rollback can itself be rolled back. A run that is paused or has
    ended stays so.
    """
    from ...node.run.state import ROLLED_BACK_TO

    commit = _send_order("rollback", target, key, step=parse_step(step, "STEP"))
    print(
        f"Rolled back: step {commit.step} has the weights of step {commit.metrics[ROLLED_BACK_TO]}, "
        f"with the hash {commit.policy_hash.hex()}."
    )


def amend(target: Target, run_file: RunFile, key: OwnerKey = None, device: Device = "auto") -> None:
    """Apply an edited run file to a run, without stopping it.

    It prints each setting that changed. The optimizer's state is kept. `[model]`, `[lora]` and
    `training.seed` cannot change. If `verification.numerics` changes, the tolerances that the run file leaves
    unset are calibrated again, on `--device`, and TARGET must be a trainer's folder.

    No file is sent. Each trainer reads its tasks and rewards again from the paths that it was started with,
    so edit those in place. See docs/guides/operating.md.
    """
    from ...node.commands.amend import amend
    from ...node.commands.status import load_key, parse_target
    from ...node.config.settings import read_settings
    from ...node.report.format import printable

    with _show_progress() as activity:
        changes = amend(
            parse_target(target), load_key(key), read_settings(run_file), run_file.parent, activity, device
        )
    for change in changes:
        print(f"Amended {printable(change)}")


def recover(
    home: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder of a surviving trainer, which must be stopped.")
    ],
    key: OwnerKey = None,
) -> None:
    """Recover a run that can no longer commit steps.

    Use it when too many trainers are lost for good to form a quorum, or after a fork or a lost patch. The
    trainer in DIR becomes the only voter, from the last step that it holds, so choose the survivor that got
    furthest. Any later steps that others hold are abandoned. Start that trainer again afterwards. See
    docs/guides/operating.md.
    """
    from ...node.commands.status import load_key
    from ...node.owner.client import recover
    from ...node.run.folder import Folder

    state = recover(Folder(locate(home)), load_key(key))
    advice = ", and revoke those that are lost" if len(state.trainers) > 1 else ""
    print(f"Recovered the run from step {state.step}. Start this trainer again{advice}.")


def _send_order(kind: str, target: str, key: Path | None, **details: Any) -> "Commit":
    """Sign and send an order of the `OrderKind` named `kind`, and return its commit."""
    from ...node.commands.status import load_key, parse_target
    from ...node.owner.client import give_order
    from ...node.records import OrderKind

    with _show_progress() as activity:
        return give_order(parse_target(target), load_key(key), activity, OrderKind(kind), **details)


@contextmanager
def _show_progress() -> Iterator["Activity"]:
    """Show what an order waits for, and say what became of it if a signal ends the command."""
    from ...node.owner.client import Interrupted
    from ...node.report.format import printable
    from ..terminal.screen import Screen

    try:
        with Screen(quiet=True, to_stderr=True) as screen:
            yield screen.activity
    except Interrupted as stop:
        print(printable(stop.outcome), file=sys.stderr)
        raise SystemExit(stop.status) from None
