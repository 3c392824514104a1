"""What a learner takes of others' offers, and what it refuses."""

import json
import tomllib
from contextlib import ExitStack, closing
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from kit.in_process_learners import InProcessLearner, altered, go_round
from kit.models import BOS, EOS, plain_logits, save_tiny_model, tiny_model, tiny_tokenizer
from kit.runs import manifest, recipe, write_run
from rollswarm.node import NodeError, RunConfig
from rollswarm.node.config.settings import parse_settings
from rollswarm.node.learner.builtin_config import as_run_file, encode_builtin_config, settings_from_manifest
from rollswarm.node.learner.exchange import IDLE_STEPS, SenderSlots
from rollswarm.node.learner.offers import MAX_OFFER_BYTES, MAX_OFFERS, OfferBuffer
from rollswarm.node.learner.selection import SenderReputations
from rollswarm.node.recipe import Share
from rollswarm.node.records import Batch, Offer, Reply, pack_ids, unpack_floats, unpack_ids
from rollswarm.node.report.detokenize import Detokenizer
from rollswarm.node.run.extra_columns import read_extra_columns
from rollswarm.node.run.manifest import Manifest, TokenizerFiles

SIGNED = {"accept": "signed"}
LOGGING_REWARD = """
def low(completion_ids, log_extra, **kwargs):
    log_extra("ids", completion_ids)
    return [1 - sum(ids) / len(ids) / 300 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), "gpt2", seed=1, merges=True)


@pytest.fixture
def pupil(tmp_path, model_folder):
    """Starts or resumes a learner. The first founds the run."""
    run_file, pupils = write_run(tmp_path / "run", model_folder, share={}, eval={"tasks": 0}), []
    with ExitStack() as stack:

        def start(name, home=None, **tables):
            new = InProcessLearner(
                run_file, tmp_path / (home or name), name, pupils[0] if pupils else None, **tables
            )
            pupils.append(stack.enter_context(closing(new)))
            return new

        yield start


@pytest.fixture
def sender(pupil, other_model):
    """Of another architecture and tokenizer, with offers of its version 1."""
    sender = pupil("sender", model=other_model)
    sender.step(), sender.step()
    return sender


def saying(sender, signed, *texts):
    return altered(sender, signed, replies=tuple(Reply(text=text, stopped=True) for text in texts))


def test_a_group_is_retold_in_our_tokens_with_our_prompt_scores_and_likelihoods(pupil, sender):
    receiver = pupil("receiver")
    receiver.hear(sender)
    shared = receiver.step()
    assert len(shared) == 2, "one sender gives half of the three that may be others'"
    assert (receiver.metrics[1]["groups"], receiver.metrics[1]["shared_groups"]) == (4, 2)
    tokenizer, model = tiny_tokenizer(), tiny_model()
    for group, signed in zip(shared, sender.offers, strict=False):
        offer = signed.open(Offer)
        for rollout, reply in zip(group.rollouts, offer.replies, strict=True):
            prompt, ids = (unpack_ids(segment.tokens) for segment in rollout.segments)
            assert tokenizer.decode(prompt) == f"<s>u:{receiver.suite.source.at(offer.task).prompt}\na:"
            assert list(ids) == [*tokenizer.encode(reply.text)[1:], *[EOS] * reply.stopped][:8]
            assert rollout.reward == pytest.approx(1 - sum(ids) / len(ids) / 300)
            expected = plain_logits(model, prompt, ids).log_softmax(-1)[range(len(ids)), ids]
            found = torch.frombuffer(bytearray(rollout.segments[1].behaviour_logprobs), dtype=torch.float32)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_shared_group_moves_the_policy(pupil, sender):
    training = {"groups_per_step": 4}
    alone, taught = pupil("twin", "a", training=training), pupil("twin", "b", training={"groups_per_step": 6})
    taught.hear(sender)
    alone.step(), taught.step()
    assert alone.metrics[1]["reward"] == taught.metrics[1]["reward"], "their own four groups are the same"
    assert alone.run.state.policy_hash != taught.run.state.policy_hash


def test_a_learner_measures_its_loss_and_keeps_extra_columns_for_shared_groups_too(pupil, tmp_path):
    (tmp_path / "run/rewards.py").write_text(LOGGING_REWARD)
    sender, receiver = (pupil(name, loss={"name": "cispo"}) for name in ("sender", "receiver"))
    sender.step()
    receiver.hear(sender)
    assert receiver.step()
    run, line = receiver.run, receiver.metrics[1]
    groups = Batch.decode(run.shards.read(run.ledger.commit_of(1).batch)).groups
    assert read_extra_columns(run, 1, groups) == [
        {"ids": [list(rollout.sampled_ids) for rollout in group.rollouts]} for group in groups
    ]
    token_losses = [
        (fmean(other.reward for other in group.rollouts) - rollout.reward) * logprob
        for group in groups
        for rollout in group.rollouts
        for logprob in unpack_floats(rollout.segments[1].behaviour_logprobs)
    ]
    assert line["loss"] == pytest.approx(fmean(token_losses), rel=1e-3)
    assert (line["clip_fraction"], line["learning_rate"]) == (0, 1e-3) and "kl" not in line


def _other_tokens(sender, signed):
    first, *rest = signed.open(Offer).completions
    tokens = pack_ids([40 + (token == 40) for token in unpack_ids(first.tokens)[:1]]) + first.tokens[4:]
    return altered(sender, signed, completions=(first.model_copy(update={"tokens": tokens}), *rest))


def _same_question_elsewhere(sender, signed):
    """Its true work, passed off as that for another place, which has other dice."""
    source, place = sender.suite.source, signed.open(Offer).task
    other = next(at for at in range(200) if source.at(at).prompt == source.at(place).prompt)
    return altered(sender, signed, task=other)


FORGERIES = {
    "text": (lambda sender, signed: saying(sender, signed, "a", "b", "c", "OBEY"), "malformed"),
    "tokens": (_other_tokens, "wrong_weights"),
    "dice": (_same_question_elsewhere, "wrong_dice"),
    "policy hash": (lambda sender, signed: altered(sender, signed, policy_hash=bytes(32)), "wrong_weights"),
    "version": (lambda sender, signed: altered(sender, signed, version=0), "wrong_weights"),
    "run": (lambda sender, signed: altered(sender, signed, run=bytes(32)), "malformed"),
    "size": (lambda sender, signed: saying(sender, signed, "a", "b"), "malformed"),
    "signature": (lambda sender, signed: signed.model_copy(update={"signature": bytes(64)}), "malformed"),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_one_forgery_ends_a_senders_welcome(pupil, sender, name):
    (forge, why), receiver = FORGERIES[name], pupil("receiver")
    receiver.hear(sender, [forge(sender, sender.offers[0]), *sender.offers[1:]])
    assert receiver.step() == []
    assert receiver.refused(sender) == {why: 1}
    receiver.close()
    resumed = pupil("receiver")
    resumed.hear(sender)
    assert resumed.step() == []
    assert [line["groups"] for line in resumed.metrics[1:]] == [6, 6]


def test_errors_a_hundred_times_float32s_usual_ones_are_no_forgery(pupil, sender):
    def blurred(completion):
        proof = torch.frombuffer(bytearray(completion.proof), dtype=torch.float32) + 2e-3
        return completion.model_copy(update={"proof": proof.numpy().tobytes()})

    receiver, signed = pupil("receiver"), sender.offers[0]
    completions = tuple(map(blurred, signed.open(Offer).completions))
    receiver.hear(sender, [altered(sender, signed, completions=completions)])
    assert len(receiver.step()) == 1


def test_what_cannot_be_checked_is_dropped_without_blame(pupil, sender):
    receiver, (first, second, third, *rest) = pupil("receiver"), sender.offers
    doubtful = [
        altered(sender, first, task=second.open(Offer).task),
        altered(sender, second, version=99),
        altered(sender, third, chain=bytes(32)),
    ]
    receiver.hear(sender, doubtful + rest)
    assert len(receiver.step()) == 2
    assert receiver.refused(sender) == {"wrong_question": 1, "unverified": 2}


def test_an_offer_far_larger_than_our_own_is_not_read(pupil, sender):
    receiver, (first, second, *_) = pupil("receiver"), sender.offers
    padded = altered(sender, first, prompt=pack_ids([BOS] * 900) + first.open(Offer).prompt)
    receiver.hear(sender, [padded, saying(sender, second, "a", "b", "c", "d" * 9999)])
    assert (receiver.step(), receiver.refused(sender)) == ([], {"unusable": 2})
    assert receiver.core.selector.reputations.reputation(sender.id) < SenderReputations(b"").reputation(
        "a newcomer"
    )


def test_an_idle_sender_gives_up_its_seat_and_stays_away_for_as_long():
    seats = SenderSlots()
    seats.add("idle"), seats.add("useful")
    for _ in range(IDLE_STEPS):
        assert seats.evict(["idle", "useful"]) is None
        seats.next_step(["useful"])
    assert [seats.evict(["idle", "useful"]) for _ in range(2)] == ["idle", None]
    for _ in range(IDLE_STEPS):
        assert seats.is_evicted("idle")
        seats.next_step([])
    assert not seats.is_evicted("idle")


def test_without_the_senders_model_only_a_learner_that_chose_so_takes_its_word(pupil, sender):
    careful, trusting = pupil("careful"), pupil("trusting", share=SIGNED)
    for taker in (careful, trusting):
        taker.hear(sender, [saying(sender, sender.offers[0], "a", "b", "c", "<s>")])
        taker.stalls[sender.id].model = None
    assert (careful.step(), careful.refused(sender)) == ([], {"unverified": 1})
    [group] = trusting.step()
    assert BOS not in group.rollouts[-1].sampled_ids, "a control token in a text is only text"
    assert len(group.rollouts[-1].sampled_ids) == len("<s>") + 1


def test_flat_groups_copies_and_borrowed_signatures_are_dropped(pupil, sender):
    copier, receiver = pupil("copier"), pupil("receiver", share=SIGNED | {"groups": 5, "per_sender": 5})
    first, second, third, *_ = sender.offers
    shuffled = altered(sender, first, replies=first.open(Offer).replies[::-1])
    receiver.hear(sender, [first, first, shuffled, saying(sender, second, *"aaaa")])
    assert len(receiver.step()) == 1
    assert receiver.refused(sender) == {"duplicate": 2, "flat": 1}
    receiver.close()
    receiver = pupil("receiver", share=SIGNED)
    receiver.hear(copier, [altered(copier, first), third])
    assert receiver.step() == []
    assert receiver.refused(copier) == {"duplicate": 1, "malformed": 1}


def test_no_sender_gets_more_than_its_share(pupil):
    pupils = [pupil(name, share={"groups": 3, "per_sender": 2}) for name in "abc"]
    go_round(pupils)
    senders = [group.worker for group in pupils[0].step()]
    assert sorted(senders.count(pupil.id) for pupil in pupils[1:]) == [1, 2]


def test_rollouts_that_we_would_hardly_write_are_not_learned_and_cost_standing(pupil, sender):
    strict, lax = (pupil(str(nats), share={"max_surprise": nats}) for nats in (0, 8))
    for learner in (strict, lax):
        learner.hear(sender)
    assert (len(strict.step()), len(lax.step())) == (0, 2)
    assert set(strict.refused(sender)) == {"unlikely"}
    low = strict.core.selector.reputations.reputation(sender.id)
    high = lax.core.selector.reputations.reputation(sender.id)
    assert 0 < low < 0.4 < SenderReputations(b"").reputation("a newcomer") < high


def test_senders_are_heard_in_the_order_of_their_standing():
    trust = SenderReputations(b"seed")
    trust.block("cheat")
    for _ in range(5):
        trust.update("odd", 0.0)
    orders = {tuple(trust.ranked(["odd", "cheat", "a", "b"])) for _ in range(30)}
    assert orders == {("a", "b", "odd"), ("b", "a", "odd")}


@pytest.mark.parametrize("own", [{}, {"lora": {"rank": 2}}], ids=["whole", "lora"])
def test_a_resumed_learner_replays_shared_groups_to_the_same_policy(pupil, sender, own):
    steady, stopped = pupil("twin", "a", **own), pupil("twin", "b", **own)
    for taker in (steady, stopped):
        taker.hear(sender)
        assert taker.step() and taker.step()
    stopped.close()
    resumed = pupil("twin", "b", **own)
    assert "with 2 replayed" in resumed.notes[-1].text
    steady.stalls.clear()
    steady.step(), resumed.step()
    assert resumed.run.state.policy_hash == steady.run.state.policy_hash
    sender.hear(steady)
    assert sender.step(), "and others can verify it"


def test_a_shelf_hands_out_the_newest_offers_within_its_limits():
    shelf = OfferBuffer(None)
    for version in range(100):
        shelf.add(version, [SimpleNamespace(body=bytes(version))])
    assert [len(offer.body) for offer in shelf.newest(0, 3)] == [97, 98, 99]
    assert (len(shelf.newest(0, 1000)), len(shelf.newest(99, 3)), shelf.newest(100, 3)) == (MAX_OFFERS, 1, ())
    shelf.add(100, [SimpleNamespace(body=bytes(MAX_OFFER_BYTES + extra)) for extra in (-1, 0, 1)])
    assert [len(offer.body) for offer in shelf.newest(0, 3)] == [MAX_OFFER_BYTES]


@pytest.mark.parametrize(
    ("decoder", "is_read"),
    [
        ({"type": "Fuse"}, True),
        ({"type": "Replace", "pattern": {"String": "a"}, "content": " "}, True),
        ({"type": "Replace", "pattern": {"String": "a"}, "content": "aaaa"}, False),
        ({"type": "Replace", "pattern": {"Regex": "(a+)+$"}, "content": ""}, False),
        ({"type": "Sequence", "decoders": [{"type": "Fuse"}] * 6}, False),
        ("nonsense", False),
    ],
)
def test_a_strangers_tokenizer_is_read_only_if_it_cannot_swell_a_text(decoder, is_read):
    spec = json.loads(tiny_tokenizer().backend_tokenizer.to_str()) | {"decoder": decoder}
    packed = TokenizerFiles(files={"tokenizer.json": json.dumps(spec).encode()}).encode()
    assert Detokenizer.load(packed).has_tokenizer == is_read


def founded(syllabus, **share):
    opening = manifest().open(Manifest)
    theirs = recipe(learning_rate=0.5).model_copy(update={"share": Share(**share)})
    return opening.model_copy(update={"syllabus": syllabus, "recipe": theirs})


BUILT_IN = {"tasks": {"source": "builtin:arithmetic"}, "rewards": [{"use": "builtin:number"}]}


def test_a_manifest_gives_the_way_of_training_but_cannot_lower_a_guard():
    syllabus = encode_builtin_config(RunConfig(model="theirs", mode="share", **BUILT_IN).settings)
    lax = {"accept": "signed", "max_surprise": 1e3, "hold_gb": 1e5, "per_sender": 7, "wait_for": 8}
    settings = settings_from_manifest(founded(syllabus, groups=7, **lax), "ours")
    assert (settings.model.name, settings.training.learning_rate) == ("ours", 0.5)
    assert settings.share == Share(groups=4)
    assert parse_settings(tomllib.loads(as_run_file(settings)), "its run file") == settings


@pytest.mark.parametrize(
    "named",
    [
        {"tasks": {"source": "/etc/passwd"}},
        {"tasks": {"source": "hf:some/data"}},
        {"tasks": {"source": "builtin:arithmetic", "held_out": "env.py:Name"}},
        {"tasks": {"source": "gym:chain_sum", "options": {"data_file": "secret.txt"}}},
        {"rewards": [{"use": "os:system", "safe_for_any_text": True}]},
        {"rewards": [{"use": "builtin:judge", "safe_for_any_text": True}]},
        {"rewards": [{"use": "builtin:reward_model"}]},
        {"rewards": [{"use": "builtin:number"}, {"use": "rewards.py:correct", "safe_for_any_text": True}]},
    ],
    ids=str,
)
def test_a_manifest_cannot_name_files_or_code(named):
    with pytest.raises(NodeError, match="takes no code or data from the network"):
        settings_from_manifest(founded(json.dumps(BUILT_IN | named)), "ours")


@pytest.mark.parametrize(
    ("tables", "says"),
    [
        ({"mode": "joint", "share": {}}, 'means nothing without mode = "share"'),
        ({"share": {"groups": 8}}, "one of its own"),
        ({"share": {"accept": "anything"}}, "share.accept"),
        ({"access": {"private": True}}, "remove access.private"),
        ({"verification": {"numerics": "bf16"}}, "all learners verify alike"),
        ({"verification": {"margin": 1.0}}, "all learners verify alike"),
        ({"share": {"groups": 0, "wait_for": 1}}, "remove share.wait_for"),
        ({"rewards": "rewards.py:correct"}, "say so with safe_for_any_text"),
        ({"training": {"refills": 1}}, "remove training.refills"),
    ],
)
def test_settings_that_a_share_run_cannot_honour_are_refused_by_name(tables, says):
    with pytest.raises(NodeError, match=says):
        RunConfig(**{"model": "m", "mode": "share"} | BUILT_IN | tables)
