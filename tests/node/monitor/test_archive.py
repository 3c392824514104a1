"""What a dashboard reads of a tiny model's real groups, here and through a peer."""

import asyncio
import shutil
from statistics import fmean

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers

from kit import cheats
from kit.group_search import search_groups
from kit.models import plain_logits, tiny_model, tiny_tokenizer
from kit.reference_trainer import WORKER, ReferenceTrainer, signed_answer_for
from kit.runs import OWNER, commit, manifest, write_run
from rollswarm.node import NodeError
from rollswarm.node.monitor import archive as archiving
from rollswarm.node.monitor import eval_history, transcripts
from rollswarm.node.monitor.archive import Archive
from rollswarm.node.records import Ban, BanEvidence, CommitKind, Completion, Lease, unpack_ids
from rollswarm.node.report.detokenize import Detokenizer
from rollswarm.node.rollouts.plan import plan
from rollswarm.node.rollouts.verification import verify_answer
from rollswarm.node.run.evals import EvalRecord, EvalSample, EvalStore
from rollswarm.node.run.extra_columns import ExtraColumnStore
from rollswarm.node.run.folder import Folder
from rollswarm.swarm.errors import Unreachable


@pytest.fixture(scope="module")
def machine(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("archived")
    sections = {"training": {"groups_per_step": 2, "keep_rollouts": 3}, "[rewards]": {"weight": 2.0}}
    machine = ReferenceTrainer(write_run(folder, model_folder, **sections), folder / "home")
    machine.train(until=4)
    return machine


@pytest.fixture
def visitor(machine, tmp_path):
    """The same ledger, without a shard."""
    shutil.copytree(machine.folder.path, tmp_path / "visitor", ignore=shutil.ignore_patterns("shards"))
    with Folder(tmp_path / "visitor").current_run() as run:
        yield run


def between(source, run):
    async def fetch(blob):
        run.shards.write(source.shards.stream(blob))

    return fetch


async def test_extra_columns_are_in_a_private_transcript_only(machine):
    group = machine.batch(4).groups[1]
    columns = {"gold": ["SECRET", None, 4.5, ["é"]]}
    ExtraColumnStore(machine.run).save(4, [group.model_copy(update={"extra_columns": columns})])
    archive = Archive(machine.run, None)
    samples = (await archive.transcript(4, 1, private=True)).samples
    assert [sample.extra_columns["gold"] for sample in samples] == ["SECRET", "null", "4.5", '["é"]']
    for transcript in (await archive.transcript(4, 1), await archive.transcript(4, 0, private=True)):
        assert "SECRET" not in transcript.model_dump_json()


async def test_groups_are_found_by_step_worker_and_reward(machine):
    async def places(**query):
        return [(group.step, group.index) for group in (await search_groups(archive, **query)).groups]

    archive, stored = Archive(machine.run, None), machine.batch(3).groups
    everything = [(step, index) for step in (4, 3, 2) for index in (0, 1)]
    assert await places() == await places(peer=WORKER.id) == everything
    rows = (await search_groups(archive, step=3)).groups
    assert [row.rewards for row in rows] == [
        [rollout.reward for rollout in group.rollouts] for group in stored
    ]
    assert rows[0].prompt == f"u:{machine.context.suite.source.at(stored[0].slot.task).prompt}\na:"
    low, high = sorted(rows, key=lambda row: fmean(row.rewards))
    middle = fmean([*low.rewards, *high.rewards])
    assert await places(step=3, least=middle) == [(3, high.index)]
    assert await places(step=3, most=middle) == [(3, low.index)]
    for query, note in [
        ({"peer": OWNER.id}, "No group of that peer"),
        ({"step": 0}, "is the base model"),
        ({"step": 1 << 70}, "its last is 4"),
    ]:
        found = await search_groups(archive, **query)
        assert not found.groups and note in found.note
    with pytest.raises(NodeError, match="Step 3 has no group 2"):
        await archive.transcript(3, 2)


async def test_no_group_is_listed_before_it_can_be_opened(machine, monkeypatch):
    ledger = machine.run.ledger
    monkeypatch.setattr(ledger, "_state", ledger.state_before(ledger.commit_of(4).height))
    archive = Archive(machine.run, None)
    newest = (await search_groups(archive)).groups[0]
    assert (await archive.transcript(newest.step, newest.index)).step == 3


async def test_a_transcript_and_the_entropy_agree_with_a_plain_forward_pass(machine):
    model, surprises = tiny_model(), []
    for group in machine.batch(1).groups:
        found = await Archive(machine.run, None).transcript(1, group.slot.index)
        for sample, rollout in zip(found.samples, group.rollouts, strict=True):
            prompt, ids = unpack_ids(rollout.segments[0].tokens), rollout.sampled_ids
            with torch.no_grad():
                logits = plain_logits(model, prompt, ids)
            own = [scores[range(len(ids)), ids].tolist() for scores in (logits, logits.log_softmax(-1))]
            assert [token.logit for token in sample.tokens] == pytest.approx(own[0], abs=1e-4)
            assert [token.logprob for token in sample.tokens] == pytest.approx(own[1], abs=1e-4)
            assert (found.prompt, sample.text) == tuple(
                tiny_tokenizer().decode(list(tokens)) for tokens in (prompt, ids)
            )
            assert sample.scores == {"low": pytest.approx(sample.reward / 2)}
            surprises += [-logprob for logprob in own[1]]
        tokens = [token for sample in found.samples for token in sample.tokens]
        assert min(token.lead for token in tokens) == pytest.approx(found.least_lead, rel=0.02)
        assert not any(token.doubtful for token in tokens)
    assert machine.run.ledger.commit_of(1).metrics["entropy"] == pytest.approx(fmean(surprises), abs=1e-4)


async def test_past_the_limit_the_rest_of_a_completion_is_one_piece(machine, monkeypatch):
    whole = await Archive(machine.run, None).transcript(2, 0)
    monkeypatch.setattr(transcripts, "MAX_TOKENS", 12)
    short = await Archive(machine.run, None).transcript(2, 0)
    assert [sample.text for sample in short.samples] == [sample.text for sample in whole.samples]
    assert max(len(sample.tokens) for sample in short.samples) == 4


async def test_a_visitor_gets_the_same_from_a_peer_and_keeps_little(machine, visitor, monkeypatch):
    batches = [machine.run.ledger.commit_of(step).batch for step in (2, 3, 4)]
    monkeypatch.setattr(archiving, "MAX_FETCHED_BYTES", batches[0].size + 4096)
    archive, here = Archive(visitor, between(machine.run, visitor)), Archive(machine.run, None)
    for step in (2, 3, 4):
        assert await search_groups(archive, step=step) == await search_groups(here, step=step)
    assert [bool(visitor.shards.missing(blob)) for blob in batches] == [True, True, False]
    assert await archive.transcript(2, 1) == await here.transcript(2, 1)
    monkeypatch.undo()
    assert await search_groups(Archive(visitor, between(machine.run, visitor))) == await search_groups(here)


async def test_what_is_out_of_reach_or_pruned_gives_a_note(machine, visitor, monkeypatch):
    async def refuse(_blob):
        raise Unreachable("no peer holds it")

    async def hang(_blob):
        await asyncio.Event().wait()

    monkeypatch.setattr(archiving, "FETCH_TIMEOUT", 0.05)
    for fetch in (None, refuse, hang):
        found = await search_groups(Archive(visitor, fetch))
        assert (found.groups, found.steps) == ([], []) and "does not hold the groups of step 4" in found.note
    with pytest.raises(NodeError, match="step 1 have been pruned"):
        await Archive(visitor, refuse).transcript(1, 0)
    visitor.shards.write(machine.run.shards.stream(machine.run.ledger.commit_of(4).batch))
    found = await search_groups(Archive(visitor, None), step=4)
    assert found.groups[0].prompt.endswith(">") and "shown as their ids" in found.note


async def test_a_bans_evidence_marks_the_edited_token_and_shows_a_malformed_answer(machine, visitor):
    slot = plan(machine.run.state, 5)[0]
    job, policy = machine.job(slot), machine.versions.checkout(slot.version)
    lease = Lease(run=machine.run.id, worker=WORKER.id, serial=1, slot=slot, job=job)
    [rows] = cheats.tokens_of(cheats.honest(policy, [job]))
    rows[1] = (*rows[1][:2], (rows[1][2] + 1) % 200 + 2, *rows[1][3:])
    [edited] = cheats.proved(machine.packer, [job], [rows])
    malformed = (Completion(tokens=b"\xff" * 7, proof=b"\xff" * 4), Completion(tokens=b"", proof=b""))
    findings = [
        verify_answer(machine.packer, job, answer, machine.tolerance) for answer in (edited, malformed)
    ]
    exhibits = (
        signed_answer_for(lease, answer).model_copy(update={"traces": finding.traces})
        for answer, finding in zip((edited, malformed), findings, strict=True)
    )
    discard_reasons = tuple(finding.discard_reason for finding in findings)
    evidence = BanEvidence(exhibits=tuple(exhibits), refusals=discard_reasons)
    ban = Ban(peer=WORKER.id, reason="wrong_dice", evidence=machine.run.shards.write([evidence.encode()]))
    archive = Archive(visitor, between(machine.run, visitor))
    assert "no trainer has banned it" in (await archive.ban_evidence(WORKER.id)).note
    commit(visitor, CommitKind.ORDER, bans=(ban,))

    first, second = (await archive.ban_evidence(WORKER.id)).transcripts
    assert (first.verdict, second.verdict) == ("wrong_dice", "malformed")
    assert [token.doubtful for token in first.samples[1].tokens[:3]] == [False, False, True]
    assert not any(token.doubtful for token in first.samples[0].tokens)
    assert [[token.logit for token in sample.tokens] for sample in second.samples] == [[None], []]


async def test_a_held_out_task_is_shown_for_committed_evaluations_of_the_same_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(eval_history, "MAX_EVALUATIONS", 5)
    with Folder(tmp_path).add_run(manifest()) as run:
        archive = Archive(run, None)
        assert "holds no evaluation" in (await archive.held_out(0)).note
        for step in range(10):
            prompt = "before an amendment" if step == 2 else "2 + 2"
            samples = (
                EvalSample(prompt=text, completion=f"{step}", reward=step) for text in ("1 + 1", prompt)
            )
            EvalStore(run.path).save(step, EvalRecord(samples=tuple(samples)))
            if step < 9:
                commit(run, metrics={"eval_reward": 0.5 if step == 6 else step})
        found = await archive.held_out(1)
        assert (found.prompt, found.tasks, found.note) == ("2 + 2", 2, "These are 3 of 9 evaluated versions.")
        assert [(sitting.step, sitting.completion) for sitting in found.sittings] == [
            (0, "0"),
            (4, "4"),
            (8, "8"),
        ]
        assert "no held-out task -1" in (await archive.held_out(-1)).note


def with_byte_fallback():
    """As Llama's: a mark for each space, the first of which is dropped, and bytes for what is unknown."""
    vocabulary = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.BPE({token: at for at, token in enumerate(vocabulary)}, [], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("make", [lambda: tiny_tokenizer().backend_tokenizer, with_byte_fallback])
def test_a_character_that_spans_tokens_goes_whole_to_the_last(make):
    tokenizer, text = make(), "a é 漢字🙂 b"
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    expected = [piece for character in text for piece in [""] * (len(character.encode()) - 1) + [character]]
    assert Detokenizer(tokenizer).pieces(ids)[-len(expected) :] == expected
    broken = [*ids[:-7], 9999, *ids[-5:-3]]
    assert "".join(Detokenizer(tokenizer).pieces(broken)) == tokenizer.decode(broken)


def test_a_broken_character_does_not_shift_the_tokens_after_it():
    tokenizer = tiny_tokenizer().backend_tokenizer
    emoji, rest = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("🙂", "abcdefghijkl"))
    assert Detokenizer(tokenizer).pieces([*emoji[:3], *rest]) == ["\ufffd", "", "", *"abcdefghijkl"]
