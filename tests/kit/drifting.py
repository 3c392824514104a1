"""A `bf16` run of real processes whose honest errors change as it trains. The benchmark uses it too."""

from collections import Counter
from dataclasses import dataclass

from kit.nodes import metrics
from kit.runs import REWARDS, write_run
from rollswarm.node.run.folder import Folder

VARIED = '''
def varied(completion_ids, **kwargs):
    """Wants many different high ids, so that the policy sharpens and yet has choices left."""
    return [sum(token >= 270 for token in set(ids)) / 16 for ids in completion_ids]
'''


@dataclass
class Result:
    accepted: Counter
    """Groups, by the worker's kind."""
    refused: Counter
    """Groups whose proofs failed."""
    bans: dict
    """The step and the reason."""
    drifts: list
    """For each step."""


def train(nodes, model, kinds, *, rate, steps, reward="varied"):
    """Train to the end, with a worker of each of `kinds`. Each starts once the one before is banned."""
    folder = nodes.folder / f"{reward}-{rate}-{len(kinds)}"
    run_file = write_run(
        folder,
        model,
        reward=f"rewards.py:{reward}",
        rewards=REWARDS + VARIED,
        sampling={"max_tokens": 16},
        training={"steps": steps, "groups_per_step": 6, "learning_rate": rate, "checkpoint_every": 50},
        verification={"numerics": "bf16"},
    )
    trainer = nodes.train(run_file, home := folder / "trainer")
    for kind in kinds:
        nodes.misbehave(kind, trainer.invite(home), folder / kind).ends(patience=8 * steps)
    trainer.ends()
    kind_of = {Folder(folder / kind).identity().id: kind for kind in kinds}
    result = Result(Counter(), Counter(), {}, [line.get("drift", 1) for line in metrics(home)])
    with Folder(home).current_run() as run:
        for commit in run.ledger.commits():
            result.bans |= {kind_of[ban.peer]: (commit.step, ban.reason) for ban in commit.bans}
        for credit in run.ledger.credit():
            kind = kind_of.get(credit.peer, "trainer")
            result.accepted[kind] = credit.accepted
            result.refused[kind] = sum(
                credit.rejected.get(why, 0) for why in ("inconclusive", "wrong_weights", "wrong_dice")
            )
    return result
