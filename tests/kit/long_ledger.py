"""The folder of a long run that never happened: signed commits with likely metrics, and no shards."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from random import Random

from kit.runs import OWNER, TRAINER, manifest, roll_back
from rollswarm.node.recipe import Share
from rollswarm.node.records import CommitKind, Contribution, SourceState
from rollswarm.node.run.folder import Folder
from rollswarm.node.run.manifest import Manifest
from rollswarm.node.run.state import Certificate
from rollswarm.swarm.broadcast.store import SHARD_SIZE, Blob
from rollswarm.swarm.identity import Identity

GROUPS = 8
STEP_SECONDS = 6.0
EVALUATIONS = 200


def write_long_ledger(
    folder: Path, steps: int, peers: int, rollbacks: Mapping[int, int] | None = None, share: bool = False
) -> None:
    """Its last step is now, and it has a quarter as many again to go. Workers take turns.

    `rollbacks` maps the step of each to the step that it restores. With `share`, the peers are learners.
    """
    rng, home = Random(0), Folder(folder)
    workers = [Identity(number.to_bytes(32)).id for number in range(peers)]
    model = manifest().open(Manifest).model.model_copy(update={"weights": _blob(rng, 269_030_016)})
    home.create()
    home.key.write_bytes(TRAINER.to_bytes())
    home.owner_key.write_bytes(OWNER.to_bytes())
    began = time.time() - steps * STEP_SECONDS
    opening = manifest(model, steps=steps + steps // 4 + 1, groups_per_step=GROUPS)
    with home.add_run(_as_share_run(opening) if share else opening) as run:
        run.ledger.disable_durability()
        for step in range(steps + 1):
            if rollbacks and step in rollbacks:
                roll_back(run, rollbacks[step])
                continue
            fields = _step(rng, step, steps, workers) if step else {"metrics": {}}
            fields["metrics"]["committed_at"] = began + step * STEP_SECONDS
            if step % max(steps // EVALUATIONS, 5) == 0:
                fields["metrics"]["eval_reward"] = _skill(step / max(steps, 1)) + rng.gauss(-0.03, 0.01)
            run.ledger.append(
                Certificate.of(run.state.build_commit(CommitKind.TRAIN, step=step, **fields), TRAINER)
            )
    home.update_state(run=run.id.hex(), role="learner" if share else "trainer")


def _as_share_run(signed):
    opening = signed.open(Manifest)
    recipe = opening.recipe.model_copy(update={"share": Share()})
    return opening.model_copy(update={"recipe": recipe}).sign(OWNER)


def _skill(progress):
    return 0.85 - 0.6 * math.exp(-4 * progress)


def _blob(rng, size):
    return Blob(size=size, shards=tuple(rng.randbytes(32) for _ in range(-(-size // SHARD_SIZE))))


def _step(rng, step, steps, workers):
    skill, seconds = _skill(step / steps), STEP_SECONDS * rng.uniform(0.7, 1.2)
    correct, tidy = skill + rng.uniform(-0.1, 0.1), rng.uniform(0.8, 1)
    turn = [workers[(step * GROUPS + index) % len(workers)] for index in range(GROUPS)]
    late = rng.choice(turn) if rng.random() < 0.2 else None
    metrics = {
        "reward": 0.9 * correct + 0.1 * tidy,
        "rewards/correct": correct,
        "rewards/format": tidy,
        "groups": GROUPS,
        "tokens": rng.randrange(6000, 9000),
        "entropy": (1.5 - skill) * rng.uniform(0.9, 1.1),
        "flat_share": sum(rng.random() < skill / 2 for _ in range(GROUPS)) / GROUPS,
        "truncated_share": rng.randrange(8) / 64,
        "invalid_rewards": 0,
        "lag": min(step - 1, 1),
        "logit_error": rng.uniform(2e-6, 2e-5),
        "least_lead": rng.expovariate(2000),
        "gradient_norm": rng.lognormvariate(-0.5, 0.3),
        "reward_std": (1 - skill) / 2 * rng.uniform(0.8, 1.2),
        "completion_length": 130 - 40 * skill + rng.uniform(-10, 10),
        "kl": 0.05 * step / steps * rng.uniform(0.8, 1.2),
        "loss": rng.gauss(0, 0.02),
        "clip_fraction": rng.expovariate(200),
        "learning_rate": 1e-6 * (1 - 0.8 * step / steps),
        "seconds": seconds,
        "time/verifying": 0.2 * seconds,
        "time/scoring": 0.02 * seconds,
        "time/learning": 0.5 * seconds,
        "time/patching": 0.1 * seconds,
    }
    return {
        "round": rng.randbytes(32),
        "members": (TRAINER.id,),
        "policy_hash": rng.randbytes(32),
        "patch": _blob(rng, rng.randrange(2_000_000, 4_000_000)),
        "batch": _blob(rng, 200_000),
        "source": SourceState(drawn=step * GROUPS),
        "contributions": tuple(
            Contribution(peer=peer, accepted=turn.count(peer), rejected={"stale": 1} if peer == late else {})
            for peer in sorted(set(turn))
        ),
        "metrics": metrics,
    }
