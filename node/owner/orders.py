"""Creating a run, and checking and signing its owner's orders, among them amendments of its recipe."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...swarm.broadcast.store import ShardStore
from ...swarm.identity import Identity, check_peer_id
from ...swarm.wire import Signed
from ..config.settings import LoraSettings, ModelSettings
from ..errors import NodeError
from ..recipe import Fingerprint, Lora, Recipe, Verification
from ..records import Order, OrderKind, Role
from ..run.folder import Folder, Run
from ..run.manifest import Manifest, ModelInfo, Probe
from ..run.state import RunState

if TYPE_CHECKING:
    from ..tasks.suite import TaskSuite

FIXED_SETTINGS = (
    "mode",
    "model.name",
    "model.revision",
    "lora",
    "lora.init",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
    "training.seed",
)
"""The settings that cannot be amended, since the weights or their dither depend on them."""
FIXED_IN_SHARE_RUNS = ("tasks", "rewards", "sampling.", "eval.tasks", "name", "description")
"""Prefixes of more settings that are fixed in a share run, whose learners must agree and take no orders."""
_KEEP_ROLLOUTS_IN_0_1 = 1000
"""The default of `training.keep_rollouts` in version 0.1, which runs created by it keep."""

NO_ORDERS_MESSAGE = (
    "A share run takes no orders, since each learner's model is its own. To change how one trains, "
    "stop it, edit its run file and start it again."
)
ENDED_MESSAGE = (
    "The run has ended. Once its trainer has stopped, a rollback can be given on that trainer's folder, "
    "and `rollswarm export --step N` gives any step as it is."
)

PendingOrder = Callable[[RunState], Signed | None]
"""A function that signs an order to follow a state, or returns None if the order is no longer needed."""


@dataclass(frozen=True)
class Amendment:
    """A change of the run's recipe that is still to be committed."""

    order: PendingOrder
    differences: list[str]
    """Each change in words, such as `training.steps: 100 → 200`."""


def create_run(
    folder: Folder,
    model: ModelInfo,
    shards: ShardStore,
    recipe: Recipe,
    probe: Probe,
    *,
    swarm: bytes | None = None,
    builtin_config: str | None = None,
) -> Run:
    """Sign a new run's manifest, and make it the folder's run. The owner's key is created if there is none.

    A learner that joins a share run creates a chain of its own, and gives that run's id as `swarm`.
    """
    owner = Identity.load_or_create(folder.owner_key)
    manifest = Manifest(
        owner=owner.id,
        trainer=folder.identity().id,
        salt=secrets.token_bytes(32),
        model=model,
        recipe=recipe,
        probe=probe,
        swarm=swarm,
        syllabus=builtin_config,
    )
    run = folder.add_run(manifest.sign(owner), shards)
    role = "learner" if recipe.share else "trainer"
    own_chain = run.id.hex() if swarm else None
    folder.update_state(run=run.swarm.hex(), chain=own_chain, role=role)
    return run


def changes_numerics(run: Run, suite: "TaskSuite") -> bool:
    """Return whether the owner's files ask for other numerics than the run has."""
    return suite.settings.verification.numerics != run.state.recipe.verification.numerics


def requested_recipe(run: Run, suite: "TaskSuite", calibrated: Verification | None = None) -> Recipe:
    """Build the recipe that the owner's files ask of a run that exists already.

    Tolerances that they leave unset are those of `calibrated`, or else the run's. The run's do not fit other
    numerics, so where `changes_numerics` holds, a recipe that is to be committed needs `calibrated`.
    """
    current = run.state.recipe
    suite = suite.with_default_max_tokens(current.sampling.max_tokens)
    suite = suite.with_default_off_policy(current.training.off_policy)
    training = suite.settings.training
    recipe = suite.recipe(suite.settings.verification.with_defaults(calibrated or current.verification))
    is_unset = "keep_rollouts" not in training.model_fields_set
    if is_unset and current.training.keep_rollouts == _KEEP_ROLLOUTS_IN_0_1:
        training = training.model_copy(update={"keep_rollouts": _KEEP_ROLLOUTS_IN_0_1})
    evaluation = recipe.eval
    if "every" not in evaluation.model_fields_set:
        evaluation = evaluation.model_copy(update={"every": current.eval.every})
    return recipe.model_copy(update={"training": training, "eval": evaluation})


def prepare_amendment(
    run: Run, model: ModelSettings, lora: LoraSettings | None, recipe: Recipe, key: Path
) -> Amendment | None:
    """Prepare the amendment that turns the run's recipe into `recipe`. Returns None if they are the same."""
    changes = diff_settings(run, model, lora, recipe)
    if not changes:
        return None
    owner = load_owner_key(run, key, f"The run file has changed ({', '.join(changes)}), and amending the run")

    def sign(state: RunState) -> Signed | None:
        return None if state.recipe == recipe else sign_amendment(state, recipe, owner)

    return Amendment(sign, list(changes.values()))


def diff_settings(
    run: Run, model: ModelSettings, lora: LoraSettings | None, recipe: Recipe
) -> dict[str, str]:
    """Describe how these settings differ from the run's, by each setting's dotted name.

    Raises NodeError if one of them cannot be amended, or if no step would be trained with them.
    """
    info = run.manifest.model
    state = run.state
    old_lora = _adapter_settings(info.adapter.lora, info.adapter.init) if info.adapter else None
    old_revision = model.revision if has_revision(info, model.revision) else info.revision
    old = _flatten(_name_at_creation(info, model.name), old_revision, old_lora, state.recipe)
    new_lora = _requested_adapter_settings(lora) if lora else None
    new = _flatten(model.name, model.revision, new_lora, recipe)
    changes = {
        name: f"{name}: {value} → {new[name]}"
        for name, value in old.items()
        if name in new and value != new[name]
    }
    forbidden = [name for name in FIXED_SETTINGS if name in changes]
    if recipe.share:
        forbidden += [name for name in changes if name.startswith(FIXED_IN_SHARE_RUNS)]
    if forbidden:
        raise NodeError(
            f"{changes[forbidden[0]]}, but a run cannot change that. Undo the edit, or train in a new --dir."
        )
    if changes and state.step >= max(state.recipe.training.steps, recipe.training.steps):
        raise NodeError(
            f"{next(iter(changes.values()))}, but this run finished at step {state.step}, so nothing "
            "would be trained with that. For a new run, name a new --dir. "
            f"To go on with this one, raise training.steps above {state.step}."
        )
    return changes


def has_revision(model: ModelInfo, revision: str | None) -> bool:
    """Return whether `revision` is the one that the run was created with, or the commit that it stood for."""
    return revision == model.revision or (revision is not None and revision == model.hub_commit)


def revision_warning(model: ModelInfo, revision: str | None) -> str | None:
    """Return a warning if a run file names another revision than the run's, whose weights are used anyway."""
    if has_revision(model, revision):
        return None
    return (
        f"The base model here is the run's, whose model.revision is {model.revision or 'unset'}. "
        f"The run file's is {revision or 'unset'}."
    )


def sign_amendment(state: RunState, recipe: Recipe, owner: Identity) -> Signed:
    """Sign the order that replaces the run's recipe."""
    return _sign_next(state, owner, kind=OrderKind.AMEND, recipe=recipe)


def load_owner_key(run: Run, path: Path, purpose: str) -> Identity:
    """Load the key of the run's owner from `path`, or raise a NodeError that starts with `purpose`."""
    owner = Identity.load(path) if path.exists() else None
    if owner is None or owner.id != run.manifest.owner:
        raise NodeError(f"{purpose} needs its owner's key. Put that at {path}.")
    return owner


def require_owner(state: RunState, key: Identity) -> None:
    """Raise NodeError unless `key` is that of the run's owner."""
    if key.id != state.owner:
        raise NodeError("That key is not the key of this run's owner.")


def sign_order(
    run: Run, owner: Identity, kind: OrderKind, peer: str | None, role: Role | None, step: int | None
) -> Signed:
    """Sign the run's next order, of any kind but an amendment or a recovery.

    Raises NodeError if the order is incomplete, or would do nothing.
    """
    state = run.state
    if state.recipe.share:
        raise NodeError(NO_ORDERS_MESSAGE)
    if kind in (OrderKind.AMEND, OrderKind.RECOVER):
        raise NodeError(f"That order is given with `rollswarm {kind}`.")
    if kind is OrderKind.ROLLBACK:
        if step is None:
            raise NodeError("A rollback needs the step whose weights it should bring back.")
        require_rollback(run, step)
        return _sign_next(state, owner, kind=kind, step=step)
    if kind is OrderKind.PAUSE and state.ended:
        raise NodeError("The run has ended, so there is nothing to pause.")
    if kind is OrderKind.PAUSE and state.paused:
        raise NodeError("The run is paused already.")
    if kind is OrderKind.RESUME and not state.paused:
        raise NodeError("The run is not paused.")
    if kind in (OrderKind.PAUSE, OrderKind.RESUME):
        return _sign_next(state, owner, kind=kind)
    if peer is None:
        raise NodeError(f"An order to {kind} needs a peer id.")
    if kind is OrderKind.ADMIT and role is None:
        raise NodeError("An admission needs a role: trainer or worker.")
    return sign_peer_order(
        state, kind, require_peer_id(peer), owner, role if kind is OrderKind.ADMIT else None
    )


def require_peer_id(peer: str) -> str:
    """Return `peer`, or raise NodeError if it is not a well-formed peer id."""
    try:
        check_peer_id(peer)
    except ValueError as error:
        raise NodeError(
            f"{peer[:60]!r} is {error}. `rollswarm status TARGET --json` lists the ids."
        ) from None
    return peer


def require_rollback(run: Run, step: int) -> None:
    """Raise NodeError unless the run has `step`, and going back to it would change the weights."""
    last = max(run.state.step, 0)
    if not 0 <= step <= last:
        raise NodeError(f"The run has no step {step}; its last is {last}.")
    if step == last:
        raise NodeError(f"Step {step} is the run's current one, so there is nothing to roll back.")
    if run.ledger.commit_of(step).policy_hash == run.state.policy_hash:
        raise NodeError(f"The run has the weights of step {step} already, as step {last}.")


def rollback_warning(state: RunState) -> str | None:
    """Return a warning if a rollback, which counts as a step, would leave the run no step to train."""
    steps = state.recipe.training.steps
    if state.ended or state.step + 1 < steps:
        return None
    return (
        f"A rollback counts as a step, and leaves none of the run's {steps}, so the run ends with the "
        f"restored weights. To train on from them, raise training.steps above {state.step + 1}, and start "
        "`train` again."
    )


def sign_peer_order(
    state: RunState, kind: OrderKind, peer: str, owner: Identity, role: Role | None = None
) -> Signed:
    """Sign the run's next order: to admit, revoke, ban or unban `peer`.

    Raises NodeError if the order would do nothing, since its peer id is then likely the wrong one.
    """
    if peer == state.owner:
        raise NodeError(f"{peer} is this run's owner key, not a node.")
    if peer in state.trainers and (kind is OrderKind.BAN or role == "worker"):
        raise NodeError(f"{peer} is a trainer of this run, not a worker. Revoke it first.")
    if peer in state.banned and role == "trainer":
        raise NodeError(f"{peer} is banned. Unban it first.")
    if kind is OrderKind.UNBAN and peer not in state.banned:
        raise NodeError(f"{peer} is not banned.")
    if kind is OrderKind.REVOKE and peer not in (*state.admitted, *state.trainers):
        raise NodeError(f"{peer} has not been admitted. To keep a peer out of an open run, ban it.")
    if kind is OrderKind.REVOKE and state.voters == (peer,):
        raise NodeError(f"{peer} is this run's only voting trainer. Have another join first.")
    return _sign_next(state, owner, kind=kind, peer=peer, role=role)


def sign_recovery(state: RunState, trainer: str, owner: Identity, after: int = 0) -> Signed:
    """Sign the order that opens a new epoch, later than epoch `after`, with `trainer` as the only voter.

    The epoch is the Unix time, so that a recovery outranks an earlier one that its ledger never heard of.
    """
    epoch = max(int(time.time()), state.epoch + 1, after + 1)
    return _sign_next(state, owner, kind=OrderKind.RECOVER, peer=trainer, parent=state.head, epoch=epoch)


def _sign_next(state: RunState, owner: Identity, **fields: Any) -> Signed:
    fields.setdefault("epoch", state.epoch)
    return Order(run=state.chain, sequence=state.orders + 1, **fields).sign(owner)


def _name_at_creation(model: ModelInfo, name: str) -> str:
    """Return `name` if the run was created with it, or else as much of the original as the manifest has."""
    if model.is_named(name):
        return name
    return model.name if model.name_digest is None else f'a path that ends in "{model.name}"'


def _adapter_settings(lora: Lora, init: Fingerprint | None) -> dict[str, object]:
    return lora.model_dump() | {"targets": sorted(set(lora.targets)), "init": str(init or "unset")}


def _requested_adapter_settings(lora: LoraSettings) -> dict[str, object]:
    """Return the run file's LoRA settings. With `lora.init`, unset ones are left to that adapter."""
    settings = _adapter_settings(lora, lora.init_fingerprint)
    if not lora.init:
        return settings
    return {name: value for name, value in settings.items() if name in lora.model_fields_set}


def _flatten(
    model_name: str, revision: str | None, lora: dict[str, object] | None, recipe: Recipe
) -> dict[str, object]:
    """Return every setting of a run by its dotted name, such as `training.steps`."""
    sections = recipe.model_dump(exclude={"tasks", "rewards", "loss_function", "sources", "agent_sources"})
    texts = {name: sections.pop(name) for name in ("name", "description")}
    if recipe.share is None:
        del sections["share"]
    if lora is not None:
        sections["lora"] = lora
    return {
        "mode": "share" if recipe.share else "joint",
        "model.name": model_name,
        "model.revision": revision or "unset",
        "lora": "unset" if lora is None else "set",
        "tasks": str(recipe.tasks),
        "rewards": ", ".join(map(str, recipe.rewards)),
        "tasks.mix": ", ".join(f"{source.name} {source.weight:g}" for source in recipe.sources) or "unset",
        "loss.use": str(recipe.loss_function),
        **{name: "unset" if text is None else f'"{text}"' for name, text in texts.items()},
        **{
            f"{section}.{name}": value
            for section, values in sections.items()
            for name, value in values.items()
        },
    }
