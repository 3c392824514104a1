"""Run files and ledgers for tests."""

import json
from dataclasses import asdict

from rollswarm.node.recipe import Evaluation, Fingerprint, Recipe, Sampling, Training, Verification
from rollswarm.node.records import CommitKind, Order, OrderKind, SourceState
from rollswarm.node.run.manifest import Manifest, ModelInfo, Probe
from rollswarm.node.run.state import Certificate, RunState
from rollswarm.swarm.broadcast.store import Blob
from rollswarm.swarm.identity import Identity
from rollswarm.verify import Tolerance

OWNER, TRAINER = Identity(b"o" * 32), Identity(b"t" * 32)
EXACT = Verification(numerics="exact", **asdict(Tolerance()))
NO_PROBE = Probe(jobs=(), completions=())
NOTHING = Blob(size=0, shards=())
FLOAT32 = {"precision": "float32"}
"""Training settings for a test with float32's tolerances. On some CPUs, the default is bfloat16."""

REWARDS = '''
def low(completion_ids, **kwargs):
    """Varies within every group, so that every step moves the policy."""
    return [1 - sum(ids) / len(ids) / 300 for ids in completion_ids]

def high(completion_ids, **kwargs):
    return [sum(ids) / len(ids) / 300 for ids in completion_ids]

def by_task(level, **kwargs):
    return [0.1 * number for number in level]
'''


def write_run(folder, model, *, reward="rewards.py:low", rewards=REWARDS, **sections):
    """A small run in `folder`. Each of `sections` adds to a table of the run file."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = (json.dumps({"prompt": f"Say {'something ' * (n % 3)}{n}", "level": n}) for n in range(40))
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    (folder / "rewards.py").write_text(rewards)
    tables = {
        "model": {"name": str(model)},
        "tasks": {"source": "tasks.jsonl"},
        "[rewards]": {"use": reward},
        "sampling": {"group_size": 4, "max_tokens": 8},
        "training": {"steps": 4, "groups_per_step": 6, "learning_rate": 1e-3, "checkpoint_every": 3},
    }
    if "share" in sections:
        tables["[rewards]"]["safe_for_any_text"] = True
    for name, values in sections.items():
        tables[name] = tables.get(name, {}) | values
    lines = ['mode = "share"'] if "share" in sections else []
    for name, values in tables.items():
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in values.items())]
    (folder / "run.toml").write_text("\n".join(lines))
    return folder / "run.toml"


def recipe(**training):
    return Recipe(
        tasks=Fingerprint(name="tasks", digest=bytes(32)),
        rewards=(Fingerprint(name="reward", digest=bytes(32)),),
        sampling=Sampling(group_size=2, max_tokens=4),
        training=Training(**training),
        eval=Evaluation(),
        verification=EXACT,
    )


def manifest(model=None, **training):
    model = model or ModelInfo(
        name="m",
        config="{}",
        layout_hash=bytes(32),
        policy_hash=bytes(32),
        weights=NOTHING,
        tokenizer=NOTHING,
        stop_ids=(1,),
    )
    opening = Manifest(
        owner=OWNER.id,
        trainer=TRAINER.id,
        salt=bytes(32),
        model=model,
        recipe=recipe(**training),
        probe=NO_PROBE,
    )
    return opening.sign(OWNER)


def state(step=0, drawn=0, run=bytes(32), **training):
    opening = RunState.initial(run, manifest(**training).open(Manifest))
    return RunState(**vars(opening) | {"step": step, "source": SourceState(drawn=drawn)})


def commit(run, kind=CommitKind.TRAIN, **changes):
    """Append the next commit, signed by the one voter. A step gets an empty patch unless told otherwise."""
    if kind is CommitKind.TRAIN:
        step = run.state.step + 1
        changes = {"step": step, "patch": NOTHING if step else None, **changes}
    return run.ledger.append(Certificate.of(run.state.build_commit(kind, **changes), TRAINER))


def amended(run, **changes):
    """Commit the owner's order that changes these parts of the recipe."""
    recipe = run.state.recipe.model_copy(update=changes)
    order = Order(run=run.id, sequence=run.state.orders + 1, kind=OrderKind.AMEND, recipe=recipe)
    commit(run, CommitKind.ORDER, orders=(order.sign(OWNER),))


def roll_back(run, to):
    """Commit the owner's order that restores the weights of step `to`."""
    order = Order(run=run.id, sequence=run.state.orders + 1, kind=OrderKind.ROLLBACK, step=to).sign(OWNER)
    back = run.state.build_rollback_commit(order, NOTHING, run.ledger.commit_of(to).policy_hash)
    return run.ledger.append(Certificate.of(back, TRAINER))
