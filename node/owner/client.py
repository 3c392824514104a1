"""Giving the owner's orders: to a running trainer, or straight into a stopped one's ledger."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from ...swarm.address import LOOPBACK
from ...swarm.discovery.address_book import MAX_ADDRESSES
from ...swarm.identity import Identity
from ...swarm.paxos import NO_BALLOT, is_quorum
from ...swarm.wire import Signed
from ..errors import FolderInUse, NodeError, TransientError
from ..lifecycle import EXPECTED_ERRORS, Stopped, explain, run_until_signalled
from ..records import Commit, Order, OrderKind, Role
from ..report.activity import Activity
from ..report.metrics import rewrite_metrics, with_commit_time
from ..report.status import history
from ..run.evals import resolve_step
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.paxos_log import PromiseFile
from ..run.state import Certificate, RunState
from .orders import require_owner, require_peer_id, rollback_warning, sign_order, sign_recovery
from .submission import NEEDS_TRAINERS, NOT_COMMITTED, Sign, Submitter, Undecided

if TYPE_CHECKING:
    from ..peer.node import Node


class Interrupted(Stopped):
    """A signal stopped the command that was giving an order. `outcome` says what became of the order."""

    def __init__(self, stop: Stopped, outcome: str) -> None:
        self.status = stop.status
        self.outcome = outcome


def give_order(
    target: Folder | Invite,
    key: Identity | None,
    activity: Activity,
    kind: OrderKind,
    *,
    peer: str | None = None,
    role: Role | None = None,
    step: int | Literal["best"] | None = None,
) -> Commit:
    """Sign an order, get it committed, and return the commit. This takes over the process's signals."""
    if peer is not None:
        require_peer_id(peer)
    owner = resolve_owner_key(target, key)

    warning = None

    def sign(run: Run) -> Signed:
        nonlocal warning
        warning = rollback_warning(run.state) if kind is OrderKind.ROLLBACK else None
        step_number = resolve_step(run, step) if step == "best" else step
        return sign_order(run, owner, kind, peer, role, step_number)

    commit = execute_order(target, owner, sign, activity)
    if warning:
        activity.warn(warning)
    return commit


def execute_order(target: Folder | Invite, owner: Identity, sign: Sign, activity: Activity) -> Commit:
    """Commit an order in the `target` folder if possible, or else through the trainers. Return the commit.

    A signal withdraws the order, unless it is committed by then.
    Raises Undecided or Interrupted. After any other NodeError, the order is never committed.
    """
    if isinstance(target, Folder):
        activity.doing("carrying out the order")
        if (commit := _commit_offline(target, owner, sign)) is not None:
            return commit
        target = invite_from_folder(target)

    from ..peer.observer import observe

    submitter = Submitter(owner, sign, activity.doing)
    try:
        return run_until_signalled(observe(target, owner, activity, submitter.submit))
    except Stopped as stop:
        return _withdraw(target, owner, submitter, activity, stop)
    except Undecided:
        raise
    except EXPECTED_ERRORS as error:
        if submitter.may_commit:
            raise Undecided(explain(error).removesuffix(".")) from None
        has_reached_ledger = activity.status is not None
        if has_reached_ledger or not isinstance(error, NodeError):
            raise
        raise TransientError(f"Gave up {activity.now.text}. {NEEDS_TRAINERS}") from None


def _withdraw(
    invite: Invite, owner: Identity, submitter: Submitter, activity: Activity, stop: Stopped
) -> Commit:
    """Take back an interrupted order, on a new connection: Ctrl-C ends the libp2p daemon too."""
    from ..peer.observer import observe

    try:
        if submitter.may_commit:
            commit = run_until_signalled(observe(invite, owner, activity, submitter.withdraw))
            if commit is not None:
                return commit
    except Undecided as undecided:
        raise Interrupted(stop, str(undecided)) from None
    except (Stopped, *EXPECTED_ERRORS):
        raise Interrupted(stop, str(Undecided("it could not be withdrawn from its trainer"))) from None
    raise Interrupted(stop, f"The order is withdrawn. {NOT_COMMITTED}") from None


async def send_order(
    node: "Node",
    owner: Identity,
    kind: OrderKind,
    *,
    peer: str | None = None,
    role: Role | None = None,
    step: int | None = None,
) -> None:
    """Send an order through a running node of any role, and wait for its commit. Raises NodeError."""
    await Submitter(owner, lambda run: sign_order(run, owner, kind, peer, role, step)).submit(node)


def order_offline(
    folder: Folder,
    owner: Identity,
    kind: OrderKind,
    *,
    peer: str | None = None,
    role: Role | None = None,
    step: int | None = None,
) -> bool:
    """Commit an order in the folder of a stopped trainer that is a quorum by itself.

    Returns False if the folder is not such a one. A rollback loads torch and the model.
    """
    commit = _commit_offline(folder, owner, lambda run: sign_order(run, owner, kind, peer, role, step))
    return commit is not None


def recover(folder: Folder, key: Identity | None) -> RunState:
    """Open a new epoch in a stopped trainer's folder, with that trainer as the only voter."""
    owner = resolve_owner_key(folder, key)
    # The run is opened once before the lock, so that a wrong path is reported and not created.
    with folder.current_run(), folder.locked(timeout=0), folder.current_run() as run:
        require_owner(run.state, owner)
        parent = _last_state_on_disk(run)
        identity = folder.identity()
        if identity.id not in parent.trainers or any(map(run.shards.missing, run.manifest.model.blobs)):
            raise NodeError(f"{folder.path} is not the folder of a trainer that holds the run. Name another.")
        is_stuck = run.halted_file.exists() or run.ledger.is_behind or parent.height < run.state.height
        if run.state.voters == (identity.id,) and not is_stuck:
            raise NodeError("This trainer is the run's only voter, so it has its quorum. Just start it.")
        marked_epoch, _ = run.ledger.mark.reached
        order = sign_recovery(parent, identity.id, owner, after=max(run.state.epoch, marked_epoch))
        run.ledger.append(Certificate.of(parent.build_order_commit(order), identity))
        run.ledger.confirm()
        run.halted_file.unlink(missing_ok=True)
        rewrite_metrics(folder.metrics, history(run))
        return run.state


def _last_state_on_disk(run: Run) -> RunState:
    """Return the newest state whose weights this folder can rebuild. A commit can arrive before its patch."""
    for commit in run.ledger.commits():
        if commit.step > run.snapshots.step and commit.patch and run.shards.missing(commit.patch):
            return run.ledger.state_before(commit.height)
    return run.ledger.state_before(run.state.height + 1)


def resolve_owner_key(target: Folder | Invite, key: Identity | None) -> Identity:
    """Return `key`, or else the owner's key from the `target` folder. Raises NodeError without either."""
    if key is None and isinstance(target, Folder) and target.owner_key.exists():
        key = Identity.load(target.owner_key)
    if key is None:
        raise NodeError(
            "An order needs the owner's key. Name the folder that created the run, or give --key FILE."
        )
    return key


def invite_from_folder(folder: Folder) -> Invite:
    """Build an invite that leads through the folder's node, or else through the peers that it remembers."""
    saved = folder.load_state()
    invite = Invite.parse(folder.invite.read_text())
    loopback = replace(LOOPBACK, port=saved.port, peer=folder.identity().id)
    addresses = dict.fromkeys([str(loopback), *invite.addresses[:2], *saved.peers])
    return Invite(run=invite.run, addresses=tuple(addresses)[:MAX_ADDRESSES])


def _commit_offline(folder: Folder, owner: Identity, sign: Sign) -> Commit | None:
    """Append the order to the folder's ledger. Returns None if its node runs, or cannot decide alone."""
    with folder.current_run() as run:
        require_owner(run.state, owner)
        if run.state.trainers == (folder.identity().id,) and not run.ledger.mark.is_copy:
            sign(run)  # This ledger cannot be behind, so a pointless order is refused without dialling.
    with suppress(FolderInUse), folder.locked(timeout=0), folder.current_run() as run:
        identity = folder.identity()
        state = run.state
        # If we are in every quorum and have accepted nothing, no other commit can be decided.
        has_accepted_nothing = PromiseFile(run.path).load(state.head).accepted == NO_BALLOT
        if not (has_accepted_nothing and is_quorum([identity.id], state.voters)):
            return None
        if run.ledger.mark.is_copy and folder.load_state().port:  # Without a port it has never met a peer.
            raise NodeError(
                f"{folder.path} is a copy, so the run's peers may hold later commits, and an order here "
                "would fork the run. Start its trainer, which takes those, and then give the order."
            )
        signed = sign(run)
        rollback_step = Order.decode(signed.body).step
        if rollback_step is None:
            commit = state.build_order_commit(signed)
        else:
            commit = _propose_rollback(run, signed, rollback_step)
        if identity.id not in commit.voters:
            raise NodeError(
                "A stopped trainer cannot revoke itself, since the other trainers must get that commit "
                "from it. Start it, and then revoke it."
            )
        run.ledger.append(Certificate.of(commit, identity))
        if rollback_step is not None:
            rewrite_metrics(folder.metrics, history(run))
        return commit
    return None


def _propose_rollback(run: Run, order: Signed, step: int) -> Commit:
    from .offline_rollback import build_rollback_patch

    patch = build_rollback_patch(run, step)
    commit = run.state.build_rollback_commit(order, patch, run.ledger.commit_of(step).policy_hash)
    return commit.model_copy(update={"metrics": with_commit_time(commit.metrics)})
