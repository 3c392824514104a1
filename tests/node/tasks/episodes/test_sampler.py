"""Seeds, retries and jobs, as a group's episodes ask for replies."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from kit.nodes import eventually
from rollswarm.node.records import Completion, Job, Row, build_rollout, pack_ids
from rollswarm.node.tasks.episodes import sampler
from rollswarm.node.tasks.episodes.capacity import Capacity
from rollswarm.node.tasks.episodes.sampler import GroupSampler

A, B, C = (pack_ids([token]) for token in (5, 6, 7))


def new_group(size=2):
    """Return a group and the list that gets its jobs."""
    rows = tuple(Row(prompt=A, sample=sample, limit=8) for sample in range(size))
    job, requests = Job(nonce=bytes(32), temperature=1, stop_ids=(), rows=rows), []
    prompts = SimpleNamespace(has_room=lambda tokens: tokens + 8 <= 16)
    return GroupSampler(None, prompts, job, requests.append), requests


def answer(request):
    """Each reply is its row's seed."""
    job = request.job
    completions = (Completion(tokens=pack_ids([row.sample]), proof=b"") for row in job.rows)
    request.answer([build_rollout(job, *pair, b"") for pair in zip(job.rows, completions, strict=True)])


async def test_a_seed_depends_on_the_request_and_how_often_it_came_but_not_on_the_order():
    asks = [(0, A, 8), (0, A, 8), (0, A, 4), (0, B, 8), (1, A, 8)]
    outcomes = set()
    for order in itertools.islice(itertools.permutations(asks), 0, None, 17):
        group, requests = new_group()
        group._submit = answer
        replies = await asyncio.gather(*(group.episodes[index].sample(*rest) for index, *rest in order))
        outcomes.add(frozenset(zip(order, (reply.segments[1].tokens for reply in replies), strict=True)))
    [outcome] = outcomes
    assert len({seed for _, seed in outcome}) == len(asks) and not requests


async def test_a_retry_and_a_second_play_get_the_reply_that_was_asked_for_already():
    group, requests = new_group(size=1)
    [episode] = group.episodes
    timed_out = asyncio.create_task(episode.sample(A))
    await eventually(lambda: requests)
    timed_out.cancel()
    await eventually(lambda: episode.abandoned)
    answer(requests[0])
    reply = await episode.sample(A)
    assert not episode.abandoned
    episode.restart()
    assert await episode.sample(A) is reply and len(requests) == 1


async def test_a_group_is_in_step_only_while_each_job_extends_every_episode(monkeypatch):
    monkeypatch.setattr(sampler, "LINGER_SECONDS", 60)
    group, requests = new_group()
    group._submit = lambda request: (requests.append(request), answer(request))

    async def play(index, *prompts):
        for prompt in prompts:
            await group.episodes[index].sample(prompt)
        group.on_episode_ended(index)

    await asyncio.gather(play(0, A, A + B, A + B + C, C, C + A), play(1, A, A + C))
    assert [(len(request.job.rows), request.is_in_step) for request in requests] == [
        *[(2, True), (2, True), (1, True)],
        *[(1, False), (1, False)],
    ]


@pytest.mark.parametrize(("prompt", "limit"), [(b"", 8), (A * 9, 8), (A, 9)])
async def test_a_request_that_no_worker_would_take_is_refused_and_stalls_nothing(prompt, limit):
    with pytest.raises(ValueError, match="no worker"):
        await new_group()[0].episodes[0].sample(prompt, limit)


async def test_places_are_bounded_and_a_group_waits_for_room_for_all_of_it():
    capacity, inside, leave = Capacity(3), [], {name: asyncio.Event() for name in "abcd"}

    async def hold(name, together):
        async with capacity.place(together):
            inside.append(name)
            await leave[name].wait()

    tasks = [asyncio.create_task(hold(*pair)) for pair in zip("abcd", (2, 1, 2, 1), strict=True)]
    await eventually(lambda: inside)
    assert inside == ["a", "b"]
    leave["a"].set()
    await eventually(lambda: len(inside) == 4)
    for event in leave.values():
        event.set()
    await asyncio.gather(*tasks)
