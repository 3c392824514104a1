"""How a run samples, learns and checks: the settings that every peer sees and the owner can amend."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ..swarm.wire import Hash, Message

MAX_GROUP_SIZE = 256
MAX_GROUP_TOKENS = 1 << 19
MAX_SEQUENCE = 1 << 16
MAX_SOURCES = 32
MAX_TARGETS = 64
MAX_TURNS = 256
LONE = "tasks"
"""The name of a run's source, unless it has a mix of them."""

Numerics = Literal["exact", "bf16"]
Accept = Literal["verified", "signed"]
Bound = Annotated[float, Field(ge=1e-12, le=1e3)]
Drift = Annotated[float, Field(ge=1, le=1e6)]
Temperature = Annotated[float, Field(ge=0.01, le=100)]
SourceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,32}$")]
Weight = Annotated[float, Field(ge=0, le=1e9)]
Level = Annotated[int, Field(ge=0, le=10**6)]


class Sampling(Message):
    group_size: Annotated[int, Field(ge=2, le=MAX_GROUP_SIZE)] = 8
    """Rollouts of each task; an advantage compares them with each other."""
    max_tokens: Annotated[int, Field(ge=1, lt=MAX_SEQUENCE)] = 256
    temperature: Temperature = 1.0
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=256)], ...], Field(max_length=16)
    ] = ()
    """A completion ends at the first of these. The trainer cuts it there; workers know only token ids."""

    @model_validator(mode="after")
    def _group_fits_a_message(self) -> Self:
        if self.group_size * self.max_tokens > MAX_GROUP_TOKENS:
            raise ValueError(f"group_size × max_tokens may be at most {MAX_GROUP_TOKENS:,}")
        return self


class Training(Message):
    steps: Annotated[int, Field(ge=1, le=10**9)] = 100
    groups_per_step: Annotated[int, Field(ge=1, le=4096)] = 8
    refills: Annotated[int, Field(ge=0, le=16)] = 0
    """How many times a flat group is replaced by one for a new task."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 1e-5
    warmup_steps: Annotated[int, Field(ge=0, le=10**9)] = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up, towards 0 after the last step."""
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    max_lag: Annotated[int, Field(ge=0, le=64)] = 1
    """How many versions a step's rollouts trail the policy that learns from them."""
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    checkpoint_every: Annotated[int, Field(ge=1, le=10**9)] = 10
    """Steps between checkpoints of the optimizer. At the default, a costly one waits for a multiple."""
    snapshot_every: Annotated[int, Field(ge=1, le=10**9)] = 50
    """Steps between the versions that peers keep whole, for late joiners."""
    gradients: Literal["float32", "int8"] = "float32"
    """How gradients travel between trainers."""
    micro_batch_tokens: Annotated[int, Field(ge=1, le=MAX_SEQUENCE)] | None = None
    """How many tokens a training pass takes at once. Unset: 384 on a CPU, and 4,096 on a GPU."""
    gradient_checkpointing: bool = False
    """Whether layers are always computed again in the backward pass, and not only when memory is short."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the training pass's products. Auto is bfloat16 on a GPU that has it, unless numerics are exact."""
    keep_rollouts: Annotated[int, Field(ge=1, le=10**9)] = 10**9
    """For how many steps, at least, trainers keep and serve a step's signed rollouts. By default, for all."""

    def rate_at(self, step: int) -> float:
        """transformers' schedules, but for a warm-up that does not spend step 1 at a rate of 0."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        past = (step - 1 - self.warmup_steps) / max(self.steps - self.warmup_steps, 1)
        shares = {"constant": 1.0, "linear": 1 - past, "cosine": (1 + math.cos(math.pi * past)) / 2}
        return self.learning_rate * shares[self.schedule]


class Limits(NamedTuple):
    """Of the ratio of a token's probability now to that when it was sampled."""

    clip_low: float
    clip_high: float
    max_ratio: float


USUAL_LIMITS = {
    "grpo": Limits(0.2, 0.2, 4.0),
    "dapo": Limits(0.2, 0.28, 4.0),
    "dr_grpo": Limits(0.2, 0.2, 4.0),
    "cispo": Limits(0.0, 0.0, 5.0),
    "gspo": Limits(3e-4, 4e-4, math.inf),
}


class Loss(Message):
    """A clip that is unset is that of the loss's paper."""

    name: Literal["grpo", "dapo", "dr_grpo", "cispo", "gspo"] = "dapo"
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    clip_high: Annotated[float, Field(gt=0, le=1e3)] | None = None
    max_ratio: Annotated[float, Field(gt=1, le=1e9)] | None = None
    """The cap on the side that the clip leaves open; for cispo, the only cap."""
    scale_rewards: Literal["none", "group"] = "none"
    """Whether advantages are divided by their group's standard deviation."""
    kl: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    """The weight of the KL divergence from the base model."""
    entropy: Annotated[float, Field(ge=-1e3, le=1e3)] = 0.0
    """The weight of the entropy bonus."""
    mask_truncated: bool = False
    """Whether completions that were cut off at the limit bear no loss."""

    @property
    def limits_set(self) -> list[str]:
        return [name for name in Limits._fields if getattr(self, name) is not None]

    @property
    def limits(self) -> Limits:
        return USUAL_LIMITS[self.name]._replace(**{name: getattr(self, name) for name in self.limits_set})

    @model_validator(mode="after")
    def _every_limit_has_an_effect(self) -> Self:
        if self.name == "cispo" and (idle := [name for name in self.limits_set if name != "max_ratio"]):
            raise ValueError(f"{idle[0]} means nothing for cispo, whose only limit is max_ratio")
        if 1 + self.limits.clip_high > self.limits.max_ratio:
            raise ValueError(
                f"clip_high ({self.limits.clip_high:g}) means nothing above max_ratio "
                f"({self.limits.max_ratio:g}). Keep max_ratio at 1 + clip_high or more"
            )
        return self


class Episodes(Message):
    """The limits of tasks that have tools or an environment."""

    max_turns: Annotated[int, Field(ge=1, le=MAX_TURNS)] = 8
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 20.0
    """Seconds for one call of a tool, of the environment or of a function of a seed."""
    max_observation: Annotated[int, Field(ge=16, le=1 << 20)] = 4000
    """Characters. The middle of a longer one is cut out."""
    on_tool_failure: Literal["observe", "end"] = "observe"
    """Whether the model reads the error and goes on, or its episode ends there."""
    processes: Annotated[int, Field(ge=1, le=64)] = 4
    """How many groups' tools and environments run at once on each trainer."""


class Curriculum(Message):
    """How a run chooses among its sources, and among a generated source's levels."""

    sources: Literal["weights", "advantage"] = "weights"
    """With "advantage", a bandit tilts the weights towards the sources that have most to teach."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 0.1
    """The bandit's. Lower is greedier."""
    explore: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share of groups that the bandit leaves to the plain weights."""
    normalize: bool = True
    """Whether each source of a mix has its advantages divided by their usual size."""
    difficulty: Literal["adaptive", "uniform"] = "adaptive"
    window: Annotated[int, Field(ge=1, le=10**6)] = 4
    """From how many levels tasks are drawn: the top one and those below it."""
    patience: Annotated[int, Field(ge=1, le=10**6)] = 8
    """How many groups are sampled at the top level before that may move."""
    raise_at: float = 0.9
    """The top level rises if those groups' mean reward is at least this,"""
    lower_at: float = 0.0
    """and falls if it is at most this."""

    @model_validator(mode="after")
    def _thresholds_are_in_order(self) -> Self:
        if self.lower_at >= self.raise_at:
            raise ValueError(f"lower_at ({self.lower_at:g}) must be below raise_at ({self.raise_at:g})")
        return self


class SourceTerms(Message):
    """What the plan needs to know of a source."""

    name: SourceName
    weight: Weight = 1.0
    difficulty: tuple[Level, Level] | None = None
    """Its lowest level and its highest."""

    def top(self, aimed: int, curriculum: "Curriculum") -> int:
        """The hardest level that is drawn. An amendment may have left `aimed` outside the levels."""
        assert self.difficulty is not None
        low, high = self.difficulty
        return min(max(aimed, low), high) if curriculum.difficulty == "adaptive" else high


class Lora(Message):
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    alpha: Annotated[float, Field(gt=0, le=1e4)] = 32.0
    targets: Annotated[
        tuple[Annotated[str, Field(pattern=r"^[\w.]{1,200}$")], ...], Field(max_length=MAX_TARGETS)
    ] = ()
    """The last parts of the names of the modules to adapt. Unset: every linear layer but the head."""


class Evaluation(Message):
    tasks: Annotated[int, Field(ge=0, le=4096)] | None = None
    """How many tasks to hold out. Unset: 128, or a tenth of a smaller file."""
    every: Annotated[int, Field(ge=0, le=10**9)] = 0
    """Steps between evaluations, besides those of the base model and the last step. 0 adds none."""


class Verification(Message):
    """The numerics, the fields of a `Tolerance`, and how far trainers may widen those."""

    numerics: Numerics
    logit_error: Bound
    margin: Bound
    pooled_error: Bound
    pooled_loss: Bound
    max_drift: Drift | None = None
    """The ceiling on the drift. Unset, the tolerances are never widened."""

    @property
    def bounds(self) -> dict[str, float]:
        """The fields of the `Tolerance`."""
        return self.model_dump(exclude={"numerics", "max_drift"})

    def widened(self, drift: float) -> Self:
        """Scale the tolerances by `drift`, up to the ceiling, as `Tolerance.scaled` does."""
        factor = min(drift, self.max_drift or 1.0)
        bounds = {name: factor * bound for name, bound in self.bounds.items()}
        return self.model_copy(update=bounds | {"pooled_loss": factor * bounds["pooled_loss"]})


class Access(Message):
    private: bool = False
    """Whether only the owner, the trainers and admitted workers get anything of the run."""


class Share(Message):
    """How one learner uses others' groups. Each has its own."""

    groups: Annotated[int, Field(ge=0, lt=4096)] | None = None
    """How many of a step's groups may be others'. Unset: half. Our own make up for any that are lacking."""
    per_sender: Annotated[int, Field(ge=1, lt=4096)] | None = None
    """How many of those may come from one sender. Unset: half."""
    accept: Accept = "verified"
    max_surprise: Annotated[float, Field(ge=0, le=1e3)] = 8.0
    """A rollout is dropped if our surprise at one of its tokens exceeds our entropy there by more nats."""
    hold_gb: Annotated[float, Field(ge=0, le=1e5)] | None = None
    """How much of others' weights we hold, to verify with. Unset: 1, or as much as our own model."""
    wait_for: Annotated[int, Field(ge=0, le=8)] = 0
    """How many other learners to meet before the first step."""

    def quota(self, training: Training) -> tuple[int, int]:
        """How many groups a step takes from others: in all, and from each."""
        groups = training.groups_per_step // 2 if self.groups is None else self.groups
        return groups, min(self.per_sender or -(-groups // 2), groups)

    def hold_bytes(self, own: int) -> int:
        return max(10**9, own) if self.hold_gb is None else int(1e9 * self.hold_gb)


class Fingerprint(Message):
    """Stands for something that only trainers hold."""

    name: Annotated[str, Field(max_length=1024)]
    digest: Hash

    def __str__(self) -> str:
        return f"{self.name} ({self.digest.hex()[:12]})"


class Recipe(Message):
    tasks: Fingerprint
    rewards: Annotated[tuple[Fingerprint, ...], Field(max_length=64)]
    sampling: Sampling
    training: Training
    eval: Evaluation
    verification: Verification
    access: Access = Access()
    loss: Loss = Loss()
    loss_function: Fingerprint | None = None
    share: Share | None = None
    """Set in a learner's chain, and only there."""
    episodes: Episodes = Episodes()
    curriculum: Curriculum = Curriculum()
    sources: Annotated[tuple[SourceTerms, ...], Field(max_length=MAX_SOURCES)] = ()
    """Empty if the run has one source, with no levels."""

    @model_validator(mode="after")
    def _some_source_is_drawn(self) -> Self:
        if self.sources and not any(each.weight for each in self.sources):
            raise ValueError("every source has the weight 0")
        return self

    def shares(self, favours: list[float]) -> list[float]:
        """In proportion to each source's groups: its weight, as any bandit's favour tilts that."""
        weights = [each.weight for each in self.sources]
        tilted = [weight * favour for weight, favour in zip(weights, favours, strict=True)]
        return tilted if self.curriculum.sources == "advantage" and any(tilted) else weights
