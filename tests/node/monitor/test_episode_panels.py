"""What a dashboard shows of a tiny model's real episodes, and of the mix that they are drawn from."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from prometheus_client import generate_latest

from kit import cheats
from kit.group_search import search_groups
from kit.models import plain_logits, tiny_model, tiny_tokenizer
from kit.reference_trainer import WORKER, ReferenceTrainer, signed_answer_for
from kit.tasks.episodes import episode_of
from kit.tasks.mixed_run import MARKUP, write_mix
from rollswarm.cli.dashboard.prometheus import RunCollector
from rollswarm.node.monitor import transcripts
from rollswarm.node.monitor.archive import Archive
from rollswarm.node.monitor.view import RunView
from rollswarm.node.records import Answer, BanEvidence, DiscardReason, Lease, unpack_bfloat16, unpack_ids
from rollswarm.node.report.detokenize import Detokenizer
from rollswarm.node.report.sources import sources_of
from rollswarm.node.rollouts.plan import plan
from rollswarm.node.rollouts.verification import verify_answer
from rollswarm.swarm.identity import Identity

pytestmark = pytest.mark.xdist_group("episode panels")
SECOND = Identity(b"2" * 32)


def with_a_second_worker(groups):
    """It takes the middle turn of three, and so never a group's last."""

    def handed_over(group):
        if len(group.turns) < 3:
            return group
        first, middle, last = group.turns
        middle = middle.model_copy(update={"answer": middle.answer.open(Answer).sign(SECOND)})
        return group.model_copy(update={"turns": (first, middle, last)})

    return list(map(handed_over, groups))


@pytest.fixture(scope="module")
def machine(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("episodes")
    machine = ReferenceTrainer(write_mix(folder, model_folder, steps=9, max_lag=0), folder / "home")
    with closing(machine.context.suite):
        machine.train(until=2, doctor=with_a_second_worker)
    return machine


@pytest.fixture
def thinning(machine):
    """A group of the base model's in which an episode ends before a later one, so that rows shift."""
    lengths = ((group, [len(one.segments) for one in group.rollouts]) for group in machine.batch(1).groups)
    return next(
        group for group, counts in lengths if max(counts) == 6 and counts != sorted(counts, reverse=True)
    )


def spelt(tokens):
    return tiny_tokenizer().decode(list(unpack_ids(tokens)))


async def test_each_turn_has_its_worker_its_observation_and_the_evidence_of_its_own_tokens(machine, thinning):
    found, model = await Archive(machine.run, None).transcript(1, thinning.slot.index), tiny_model()
    leases = [turn.lease.open(Lease) for turn in thinning.turns]
    assert (found.source, found.difficulty) == ("climb", 1)
    assert found.prompt == spelt(leases[0].job.rows[0].prompt)
    assert [turn.worker for turn in found.turns] == [WORKER.id, SECOND.id, WORKER.id]
    assert [turn.rollouts for turn in found.turns] == [len(lease.job.rows) for lease in leases]
    assert found.least_lead == min(turn.least_lead for turn in thinning.turns)
    for lease, turn in zip(leases, thinning.turns, strict=True):
        for row, said, trace in zip(
            lease.job.rows, turn.answer.open(Answer).completions, turn.traces, strict=True
        ):
            sample, ids = found.samples[episode_of(row, 4)], unpack_ids(said.tokens)
            *earlier, move = sample.moves[: lease.turn + 1]
            tokens = sample.tokens[sum(segment.tokens for segment in earlier) :][: move.tokens]
            with torch.no_grad():
                logits = plain_logits(model, unpack_ids(row.prompt), ids)[range(len(ids)), ids]
            assert [token.logit for token in tokens] == pytest.approx(logits.tolist(), abs=1e-4)
            assert [token.lead for token in tokens] == pytest.approx(unpack_bfloat16(trace.leads), rel=0.01)
            assert spelt(row.prompt).endswith(move.given) and (MARKUP in move.given) == (lease.turn > 0)
    for sample, rollout in zip(found.samples, thinning.rollouts, strict=True):
        assert sample.outcome.ending == rollout.episode.ending and MARKUP not in sample.text


async def test_the_turns_of_an_episode_share_its_room_for_tokens(machine, thinning, monkeypatch):
    whole = await Archive(machine.run, None).transcript(1, thinning.slot.index)
    monkeypatch.setattr(transcripts, "MAX_TOKENS", 4 * 5)
    short = await Archive(machine.run, None).transcript(1, thinning.slot.index)
    assert [sample.text for sample in short.samples] == [sample.text for sample in whole.samples]
    longest = max(zip(whole.samples, short.samples, strict=True), key=lambda pair: len(pair[0].tokens))
    assert len(longest[1].moves) == 3 and len(longest[1].tokens) < len(longest[0].tokens)
    for sample in short.samples:  # What there is no room for is one piece of each turn.
        assert sum(move.tokens for move in sample.moves) == len(sample.tokens) <= 5 + len(sample.moves)


async def test_groups_are_found_by_source_and_by_the_worker_of_any_turn(machine):
    async def places(**query):
        return [(group.step, group.index) for group in (await search_groups(archive, **query)).groups]

    def those(is_wanted):
        return [(group.slot.step, group.slot.index) for group in stored if is_wanted(group)]

    archive, stored = Archive(machine.run, None), [*machine.batch(2).groups, *machine.batch(1).groups]
    assert await places(peer=SECOND.id) == those(lambda group: len(group.turns) == 3) != []
    assert await places(source="say") == those(lambda group: group.slot.source == "say") != []
    assert await places(source="say", peer=SECOND.id) == []
    assert "No group of that source" in (await search_groups(archive, source="gone")).note
    for row, group in zip((await search_groups(archive)).groups, stored, strict=True):
        is_game = row.source == "climb"
        assert (row.difficulty, row.turns) == ((row.step, len(group.turns)) if is_game else (None, None))
        assert row.prompt.endswith("a:") and MARKUP not in row.prompt
    plain = await archive.transcript(*(await places(source="say"))[0])
    assert (plain.turns, plain.samples[0].moves, plain.samples[0].outcome) == ([], [], None)


def test_a_rejected_later_turn_is_shown_with_what_each_episode_had_come_to(machine, thinning):
    lease = thinning.turns[1].lease.open(Lease)
    [rows] = cheats.tokens_of(cheats.honest(machine.versions.checkout(0), [lease.job]))
    rows[0] = ((rows[0][0] + 1) % 200 + 2, *rows[0][1:])
    [edited] = cheats.proved(machine.packer, [lease.job], [rows])
    traces = verify_answer(machine.packer, lease.job, edited, machine.tolerance).traces
    rejected = signed_answer_for(lease, edited).model_copy(update={"traces": traces})
    detokenizer = Detokenizer(tiny_tokenizer().backend_tokenizer)
    transcriber = transcripts.Transcriber(detokenizer, machine.run.state.recipe.verification)
    [found] = transcriber.transcribe_evidence(
        BanEvidence(exhibits=(rejected,), refusals=(DiscardReason.WRONG_DICE,))
    )
    assert [turn.turn for turn in found.turns] == [1] and found.samples[0].tokens[0].doubtful
    assert found.prompt.endswith(" to go\n") and all(
        MARKUP in sample.moves[0].given for sample in found.samples
    )
    for sample, row in zip(found.samples, lease.job.rows, strict=True):
        [move] = sample.moves
        assert (move.turn, found.prompt + move.given) == (1, spelt(row.prompt))


@pytest.mark.parametrize("curriculum", [{}, {"sources": "weights", "difficulty": "uniform"}])
def test_a_sources_share_and_top_level_are_those_of_the_plan(machine, curriculum):
    recipe = machine.run.state.recipe
    changes = {
        "training": recipe.training.model_copy(update={"groups_per_step": 400}),
        "curriculum": recipe.curriculum.model_copy(update=curriculum),
    }
    state = replace(machine.run.state, recipe=recipe.model_copy(update=changes))
    slots, (climb, say) = plan(state, 3), sources_of(state)
    drawn = Counter(slot.source for slot in slots)
    assert [climb.share, say.share] == pytest.approx([drawn["climb"] / 400, drawn["say"] / 400], abs=1 / 400)
    assert (abs(climb.share - 2 / 3) < 2 / 400) == bool(curriculum)
    assert (climb.top, say.top) == (max(slot.difficulty or 0 for slot in slots), None)
    assert climb.top == (6 if curriculum else 3)


def test_the_overview_and_prometheus_have_each_sources_reward_over_its_rollouts(machine):
    view, groups = RunView(machine.run), [*machine.batch(1).groups, *machine.batch(2).groups]
    overview, scraped = view.overview(private=False), generate_latest(RunCollector(view)).decode()
    assert overview.has_episodes and [source.name for source in overview.sources] == ["climb", "say"]
    for row in overview.sources:
        rewards = [
            rollout.reward for group in groups if group.slot.source == row.name for rollout in group.rollouts
        ]
        assert row.reward == pytest.approx(fmean(rewards))
        assert f'rollswarm_source_reward{{source="{row.name}"}} {row.reward}' in scraped
    assert [line for line in scraped.splitlines() if line.startswith("rollswarm_source_top")] == [
        'rollswarm_source_top{source="climb"} 3.0'
    ]
