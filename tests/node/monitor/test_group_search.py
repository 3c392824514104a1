"""Searching groups: by a worker's name, by reward, in order, and with a note of what was left out."""

import struct
from types import SimpleNamespace

import pytest

from kit.group_search import search_groups
from kit.runs import commit, manifest
from rollswarm.node.monitor import archive as archiving
from rollswarm.node.monitor.archive import Archive
from rollswarm.node.records import Batch, Contribution, Group, Rollout, Slot, Turn
from rollswarm.node.run.folder import Folder
from rollswarm.swarm.identity import Identity
from rollswarm.swarm.wire import Signed

ANN, BOB = (Identity(bytes([number]) * 32).id for number in (1, 2))
[FLOAT32_SEVEN_TENTHS] = struct.unpack("f", struct.pack("f", 0.7))


@pytest.fixture
def swarm(tmp_path):
    """An archive, and a function that commits a step of groups, each given as its worker and its rewards."""

    def build_group(index, worker, rewards):
        signed = Signed(body=b"", signer=worker, signature=bytes(64))
        slot = Slot(step=run.state.step + 1, index=index, version=0, task=0, nonce=bytes(32))
        turn = Turn(lease=signed, answer=signed, logit_error=0, least_lead=0)
        rollouts = tuple(Rollout(segments=(), stopped=True, reward=reward) for reward in rewards)
        return Group(slot=slot, temperature=1.0, turns=(turn,), rollouts=rollouts)

    def train(*groups):
        batch = Batch(groups=tuple(build_group(index, *group) for index, group in enumerate(groups)))
        credit = tuple(Contribution(peer=worker, accepted=1) for worker in sorted(dict(groups)))
        commit(run, batch=run.shards.write([batch.encode()]), contributions=credit)

    with Folder(tmp_path).add_run(manifest()) as run:
        commit(run)
        yield SimpleNamespace(archive=Archive(run, None), train=train)


@pytest.mark.parametrize(
    ("rewards", "mean"),
    [
        ([1.0] * 6, 1),
        ([0.7 + 0.2 + 0.1] * 3, 1),
        ([FLOAT32_SEVEN_TENTHS, None], 0.7),
        ([0.1 + 0.2, -0.3], 0),
        ([1e-9, 3e-9], 2e-9),
        ([1e308, 1e308], 1e308),
    ],
)
async def test_a_bound_on_the_reward_allows_for_rounding_and_for_no_more(swarm, rewards, mean):
    swarm.train((ANN, rewards), (ANN, [None, None]))
    miss = 1e-4 * rewards[0]
    for bounds, count in [
        ({"least": mean, "most": mean}, 1),
        ({"least": mean + miss}, 0),
        ({"most": mean - miss}, 0),
    ]:
        assert len((await search_groups(swarm.archive, **bounds)).groups) == count


@pytest.mark.parametrize(
    ("names", "text", "workers"),
    [
        ({ANN: "local 1", BOB: "local 10"}, "Local 1", [ANN]),
        ({ANN: "local 1", BOB: "local 10"}, "local ", [ANN, BOB]),
        ({ANN: "box", BOB: "box"}, "box", [ANN, BOB]),
        ({ANN: "1", BOB: "2"}, "2", [BOB]),  # Every id starts with "12D3".
        ({BOB: ANN[-6:]}, ANN[-6:], [ANN, BOB]),
        ({BOB: ANN}, ANN, [ANN]),
        ({}, f"…{BOB[-6:]}", [BOB]),
        ({ANN: "box"}, "nobody", []),
    ],
)
async def test_a_worker_is_found_by_its_closest_name_or_by_its_id(swarm, names, text, workers):
    swarm.train((ANN, [0, 1]), (BOB, [0, 1]))
    found = await search_groups(swarm.archive, names, peer=text)
    assert [row.worker for row in found.groups] == workers
    assert found.names == {worker: names[worker] for worker in workers if worker in names}


async def test_sorting_covers_every_searched_step_and_a_search_says_where_it_stopped(swarm, monkeypatch):
    async def rewards_and_note(**query):
        found = await search_groups(swarm.archive, **query)
        return [row.reward for row in found.groups], found.note or ""

    for first, second in [(9, -9), (5, -5), (None, 2), (0, 1)]:
        swarm.train((ANN, [first]), (BOB, [second]))
    assert (await rewards_and_note(sort="reward"))[0] == [-9, -5, 0, 1, 2, 5, 9, None]
    rewards, note = await rewards_and_note(sort="-reward")
    assert rewards == [9, 5, 2, 1, 0, -5, -9, None] and "not searched" not in note

    monkeypatch.setattr(archiving, "MAX_ROWS", 2)
    rewards, note = await rewards_and_note()
    assert rewards == [0, 1] and "Steps before 4 were not searched" in note
    monkeypatch.setattr(archiving, "MAX_SEARCHED_STEPS", 3)
    rewards, note = await rewards_and_note(sort="-reward")
    assert rewards == [5, 2] and "the highest 2 of 6 groups" in note and "Steps before 2 were not" in note
    for query in ({}, {"peer": ANN}):
        rewards, note = await rewards_and_note(least=9, **query)
        assert rewards == [] and "Steps before 2 were not searched" in note
    monkeypatch.setattr(archiving, "MAX_SEARCHED_BYTES", 1)
    assert "Steps before 4 were not searched" in (await rewards_and_note(least=9))[1]
    assert (await rewards_and_note(least=9, step=1))[0] == [9]
