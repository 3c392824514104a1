"""Our gradient and metrics against those of TRL's GRPOTrainer, which samples and scores the batch."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kit import ROOT
from kit.models import EOS, plain_logits, tiny_model, tiny_policy, tiny_tokenizer
from kit.runs import NOTHING, state
from rollswarm.node.config.user_code import CodeLoader
from rollswarm.node.inference.packing import Packer
from rollswarm.node.optim.custom_loss import CustomLoss
from rollswarm.node.optim.gradient import compute_gradient
from rollswarm.node.optim.loss_metrics import LossMetrics
from rollswarm.node.optim.objective import Objective, compute_advantages
from rollswarm.node.optim.one_pass import OnePassGradient
from rollswarm.node.optim.updater import UncommittedUpdate
from rollswarm.node.policy.model import Policy
from rollswarm.node.recipe import Loss
from rollswarm.node.records import Batch, Group, Rollout, Segment, Slot, pack_ids
from rollswarm.node.tasks.scores import RewardDiagnostics
from rollswarm.node.training.commits import train_commit_builder

# Of one length: TRL pads prompts on the left without moving their positions, which GPT-2 notices.
PROMPTS = ["Hiya", "Hi, ", "flat"]
GROUP, TEMPERATURE, LIMIT = 4, 0.8, 10
SLOT = Slot(step=2, index=0, task=0, nonce=bytes(32), version=0)

IN_TRL = {
    "grpo": {"loss_type": "grpo", "delta": 4.0},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 4.0},
    "dr_grpo": {"loss_type": "dr_grpo", "delta": 4.0},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
}


LOSS_METRICS = {
    "loss": "loss",
    "kl": "kl",
    "clip_ratio/region_mean": "clip_fraction",
    "cispo_clip_ratio": "clip_fraction",
}
"""Our name for each of TRL's metrics."""
ALL_METRICS = LOSS_METRICS | {
    "reward_std": "reward_std",
    "completions/mean_length": "completion_length",
    "learning_rate": "learning_rate",
}


def reward(prompts, completion_ids, **kwargs):
    return [
        0.25 if prompt == "flat" else sum(ids) % 8 / 4
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def trl_trainer(model, folder, options):
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        report_to=[],
        gradient_checkpointing=False,
        disable_dropout=True,
        per_device_train_batch_size=GROUP * len(PROMPTS),
        num_generations=GROUP,
        max_completion_length=LIMIT,
        temperature=TEMPERATURE,
        generation_kwargs={"sequence_bias": [[[EOS], 4.0]]},  # So that lengths differ.
        **{"scale_rewards": "none"} | options,
    )
    tasks = Dataset.from_dict({"prompt": PROMPTS})
    trainer = GRPOTrainer(model, reward, config, train_dataset=tasks, processing_class=tiny_tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def as_groups(batch, model, staleness):
    """TRL's batch in our records, and behaviour log-probabilities in its shape, off by `staleness` or so."""
    rollouts, old = [], torch.zeros(batch["completion_ids"].shape)
    # Good rollouts and bad ones each drift both ways, so that every clip meets some.
    ways = {False: itertools.cycle([-1, 1]), True: itertools.cycle([1, -1])}
    for row, padded in enumerate(batch["completion_ids"].tolist()):
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
        ids = padded[: padded.index(EOS) + 1] if EOS in padded else padded
        logprobs = (plain_logits(model, prompt, ids) / TEMPERATURE).log_softmax(-1)[range(len(ids)), ids]
        drift = torch.linspace(1.5, -0.5, len(ids)) * next(ways[bool(batch["advantages"][row] < 0)])
        old[row, : len(ids)] = logprobs = logprobs.detach() + staleness * drift
        sampled = Segment(tokens=pack_ids(ids), behaviour_logprobs=logprobs.numpy().tobytes())
        [score] = reward([PROMPTS[row // GROUP]], [ids])
        rollouts.append(
            Rollout(segments=(Segment(tokens=pack_ids(prompt)), sampled), stopped=EOS in ids, reward=score)
        )
    assert len({len(rollout.sampled_ids) for rollout in rollouts}) > 1
    groups = [
        Group(slot=SLOT, temperature=TEMPERATURE, turns=(), rollouts=tuple(rollouts[start : start + GROUP]))
        for start in range(0, len(rollouts), GROUP)
    ]
    return groups, old


def both_gradients(folder, loss, options, architecture="llama", stale=True, custom=None):
    """Ours, TRL's, and the share of the rollouts that stopped."""
    ours, base = tiny_model(architecture), tiny_policy(architecture, seed=2)
    theirs = copy.deepcopy(ours)
    if loss.kl:  # TRL loads its reference from where the model says that it came from.
        base.model.save_pretrained(folder)
        theirs.config._name_or_path = str(folder)
    trainer = trl_trainer(theirs, folder, IN_TRL[loss.name] | options)
    batch = trainer._generate_and_score_completions(
        [{"prompt": prompt} for prompt in PROMPTS for _ in range(GROUP)]
    )
    groups, old = as_groups(batch, ours, stale * (2e-3 if loss.name == "gspo" else 1.5))
    their_loss = trainer._compute_loss(theirs, batch | {"old_per_token_logps": old})
    their_loss.backward()
    clips = ["cispo_clip_ratio"] if loss.name == "cispo" else ["clip_ratio/low_mean", "clip_ratio/high_mean"]
    assert custom or {trainer._metrics["train"][metric][-1] > 0 for metric in clips} == {stale}

    found = compute_gradient(
        Packer(Policy(ours)), groups, Objective(loss, LIMIT, custom), lambda: nullcontext(Packer(base))
    )
    if not loss.mask_truncated or loss.name in ("dapo", "cispo"):
        logged = {name: values[-1] for name, values in trainer._metrics["train"].items()}
        assert_same_metrics(found.metrics.means, logged | {"loss": their_loss.item()}, LOSS_METRICS)
    mine = torch.cat([found.sums[name].flatten() for name, _ in theirs.named_parameters()]) / found.count
    stopped = [rollout.stopped for group in groups for rollout in group.rollouts]
    return (
        mine,
        torch.cat([parameter.grad.flatten() for parameter in theirs.parameters()]),
        sum(stopped) / len(stopped),
    )


def assert_same_metrics(ours, logged, names):
    """Check that we have those of `names` that TRL logged and no others, with the same values."""
    expected = {name: logged[trl_name] for trl_name, name in names.items() if trl_name in logged}
    found = {name: value for name, value in ours.items() if name in names.values()}
    assert found == pytest.approx(expected, rel=1e-5, abs=1e-6)
    for name, value in expected.items():
        print(f"{name} differs by {abs(found[name] - value):.1e} from {value:.3g}")


def assert_same(mine, theirs, _stopped=None):
    print(f"relative error {(mine - theirs).norm() / theirs.norm():.1e}")
    assert (mine - theirs).norm() < 2e-5 * theirs.norm()


@pytest.mark.parametrize("stale", [False, True], ids=["on policy", "stale"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2", "bloom"])
def test_the_gradient_is_that_of_trl(architecture, stale, tmp_path):
    assert_same(*both_gradients(tmp_path, Loss(), {}, architecture, stale))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {}), ({"scale_rewards": "group"}, {"scale_rewards": "group"}), ({"kl": 0.04}, {"beta": 0.04})],
    ids=["plain", "scaled", "kl"],
)
@pytest.mark.parametrize("name", IN_TRL)
def test_each_loss_gives_trls_gradient(name, ours, theirs, tmp_path):
    assert_same(*both_gradients(tmp_path, Loss(name=name, **ours), theirs))


@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        (Loss(entropy=0.5), {"entropy_coef": 0.5}),
        (Loss(name="cispo", entropy=0.5, max_ratio=1.5), {"entropy_coef": 0.5, "epsilon_high": 1.5}),
        (Loss(clip_low=0.6, clip_high=0.9, max_ratio=2), {"epsilon": 0.6, "epsilon_high": 0.9, "delta": 2.0}),
        (Loss(name="gspo", max_ratio=1.0005), {"delta": 1.0005}),
    ],
    ids=["entropy", "cispo", "limits", "gspo"],
)
def test_so_do_the_entropy_bonus_and_other_limits(loss, theirs, tmp_path):
    assert_same(*both_gradients(tmp_path, loss, theirs))


@pytest.mark.parametrize("name", IN_TRL)
def test_masking_gives_trls_gradient_but_for_the_masked_rollouts_that_trl_still_counts(name, tmp_path):
    loss = Loss(name=name, mask_truncated=True)
    mine, theirs, stopped = both_gradients(tmp_path, loss, {"mask_truncated_completions": True})
    assert 0 < stopped < 1
    assert_same(mine, theirs if name in ("dapo", "cispo") else theirs / stopped)


def test_the_custom_loss_in_the_docs_is_trls_sapo(tmp_path):
    section = (ROOT / "docs" / "guides" / "algorithms.md").read_text().split("## Add a loss")[1]
    (tmp_path / "losses.py").write_text(section.split("```python")[1].split("```")[0])
    custom = CustomLoss(CodeLoader(tmp_path).load("losses.py:soft_gate"))
    assert_same(*both_gradients(tmp_path, Loss(name="grpo"), {"loss_type": "sapo"}, custom=custom))


@pytest.mark.parametrize(
    ("name", "kl", "schedule", "is_one_pass"),
    [
        ("dapo", 0.04, "linear", False),
        ("dapo", 0.04, "cosine", True),
        ("gspo", 0.0, "constant", False),
        ("dr_grpo", 0.0, "linear", True),
    ],
)
def test_a_commit_has_the_metrics_that_trl_logs_while_it_trains(name, kl, schedule, is_one_pass, tmp_path):
    loss, base, theirs = Loss(name=name, kl=kl), tiny_policy(seed=2), tiny_model()
    base.model.save_pretrained(tmp_path)
    theirs.config._name_or_path = str(tmp_path)
    options = {"beta": kl, "learning_rate": 0.01, "lr_scheduler_type": schedule, "max_steps": 3}
    options |= {"logging_steps": 1, "save_strategy": "no", "shuffle_dataset": False, "disable_tqdm": True}
    trainer = trl_trainer(theirs, tmp_path, IN_TRL[name] | options)
    steps = []

    def sample(inputs, original=trainer._generate_and_score_completions):
        batch = original(inputs)
        ours = tiny_model()
        ours.load_state_dict(theirs.state_dict())
        with torch.no_grad():
            groups, old = as_groups(batch, ours, 0 if is_one_pass else 2e-3 if name == "gspo" else 1.5)
        steps.append((Packer(Policy(ours)), groups))
        return batch if is_one_pass else batch | {"old_per_token_logps": old}

    trainer._generate_and_score_completions = sample
    trainer.train()

    objective, reference = Objective(loss, LIMIT), lambda: nullcontext(Packer(base))
    for (packer, groups), logged in zip(steps, trainer.state.log_history[:3], strict=True):
        if is_one_pass:
            one_pass = OnePassGradient(packer, lambda _: None, objective, reference)
            for group in groups:
                one_pass.add(group)
            measured = one_pass.take().metrics
        else:  # As two trainers would, of which one has only the flat group.
            first, second = (
                compute_gradient(packer, part, objective, reference) for part in (groups[:2], groups[2:])
            )
            measured = first.metrics + LossMetrics.decode(second.metrics.encode())
        before = state(logged["step"] - 1, steps=3, learning_rate=0.01, schedule=schedule, warmup_steps=0)
        update = UncommittedUpdate(logged["step"], bytes(32), NOTHING, NOTHING, bytes(32), None)
        build = train_commit_builder(
            before,
            update,
            Batch(groups=groups),
            RewardDiagnostics(),
            measured,
            credit=(),
            seconds=1,
            metrics={},
        )
        assert groups[2].is_flat and (logged["clip_ratio/region_mean"] == 0) == is_one_pass
        assert logged.keys() >= {"loss", "reward_std", "completions/mean_length", "learning_rate"}
        assert ("kl" in logged) == bool(kl)
        assert_same_metrics(build(before).metrics, logged, ALL_METRICS)


def test_invalid_rewards_are_left_out_of_the_baseline():
    assert compute_advantages([1.0, None, None, 0.0]) == [0.5, 0.0, 0.0, -0.5]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [None, None], [None, 1.0]])
def test_a_flat_group_has_no_advantage_at_all(rewards, scaled):
    assert compute_advantages(rewards, scaled=scaled) == [0.0] * len(rewards)
