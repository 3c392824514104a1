"""The owner's commands about a peer."""

from pathlib import Path
from typing import Annotated

import typer

from ..node.run.text import locate
from .arguments import Role, Target

PeerId = Annotated[str, typer.Argument(metavar="PEER", help="Its peer id, in full.")]
OwnersKey = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The owner's key. Default: the folder's.")
]


def admit(
    target: Target,
    peer: PeerId,
    role: Annotated[Role, typer.Option(help="A trainer is trusted with the run.")] = Role.TRAINER,
    key: OwnersKey = None,
) -> None:
    """Let a trainer into a run, or a worker into a private one."""
    _order("admit", target, peer, key, f"Admitted as a {role}:", role)


def revoke(target: Target, peer: PeerId, key: OwnersKey = None) -> None:
    """Take back an admission."""
    _order("revoke", target, peer, key, "Revoked the admission of")


def ban(target: Target, peer: PeerId, key: OwnersKey = None) -> None:
    """Take no more work from a peer."""
    _order("ban", target, peer, key, "Banned")


def unban(target: Target, peer: PeerId, key: OwnersKey = None) -> None:
    """Lift a ban, the owner's or a trainer's."""
    _order("unban", target, peer, key, "Lifted the ban on")


def recover(
    home: Annotated[Path, typer.Argument(metavar="DIR", help="A stopped trainer's folder.")],
    key: OwnersKey = None,
) -> None:
    """Go on after a quorum of trainers is lost for good.

    That trainer becomes the only voter, from the last step that it holds, so choose the survivor that
    got furthest. Any later steps that others hold are abandoned. Start it again afterwards.
    """
    from ..node.roles.ordering import recover
    from ..node.roles.target import load_key
    from ..node.run.folder import Folder

    state = recover(Folder(locate(home)), load_key(key))
    print(
        f"Recovered the run from step {state.step}. Start this trainer again, and revoke those that are lost."
    )


def _order(kind: str, target: str, peer: str, key: Path | None, done: str, role: Role | None = None) -> None:
    from ..node.records import OrderKind
    from ..node.roles.ordering import give_order
    from ..node.roles.target import load_key, parse_target
    from .screen import Screen

    with Screen(quiet=True) as screen:
        give_order(
            parse_target(target),
            load_key(key),
            OrderKind(kind),
            peer,
            role.value if role else None,
            screen.activity,
        )
    print(f"{done} {peer}.")


COMMANDS = (admit, revoke, ban, unban, recover)
