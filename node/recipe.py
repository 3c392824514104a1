"""The recipe: the settings of a run that every peer holds, and that the owner can amend.

The manifest holds the first recipe, and each amendment in the ledger holds a whole new one, so the names and
the order of these fields are fixed. Most classes here are also sections of the run file, and their docstrings
are the text of the configuration reference.
"""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ..swarm.wire import Hash, Message

MAX_DESCRIPTION = 4000
MAX_GROUP_SIZE = 256
MAX_GROUP_TOKENS = 1 << 19
MAX_LAG = 64
MAX_RUN_NAME = 200
MAX_SEQUENCE = 1 << 16
MAX_SOURCES = 32
MAX_TARGETS = 64
MAX_TURNS = 256
MAX_DELAYED_LAG = 2
"""The largest `max_lag` at which `off_policy = "auto"` delays the gradient."""
SINGLE_SOURCE = "tasks"
"""The name of a run's task source when it has only one, and no mix."""

Numerics = Literal["exact", "fp16", "bf16"]
Accept = Literal["verified", "signed"]
ToleranceValue = Annotated[float, Field(ge=1e-12, le=1e3)]
"""One verification tolerance, in logits."""
Drift = Annotated[float, Field(ge=1, le=1e6)]
"""A factor by which the verification tolerances are widened."""
Temperature = Annotated[float, Field(ge=0.01, le=100)]
SourceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,32}$")]
Weight = Annotated[float, Field(ge=0, le=1e9)]
Level = Annotated[int, Field(ge=0, le=10**6)]
RunName = Annotated[str, Field(max_length=MAX_RUN_NAME)]
Description = Annotated[str, Field(max_length=MAX_DESCRIPTION)]


class Sampling(Message):
    """How the rollouts of each task are generated."""

    group_size: Annotated[int, Field(ge=2, le=MAX_GROUP_SIZE)] = 8
    """The number of rollouts sampled for each task. They form a group, within which advantages are computed.
    TRL calls it `num_generations`, and verl `rollout.n`.
    """
    max_tokens: Annotated[int, Field(ge=1, lt=MAX_SEQUENCE)] = 256
    """The longest completion, in tokens; in a multi-turn episode it applies to each reply. If unset, an
    existing run keeps its value, and a new run gets 2,048, or as little as 256 where the model's context is
    short; a share run gets 256. `rollswarm check` shows the value. `group_size` times `max_tokens` may be at
    most 524,288. TRL calls it `max_completion_length`, and verl `data.max_response_length`.
    """
    temperature: Temperature = 1.0
    """The sampling temperature, as in TRL. There is no `top_p` or `top_k`, because rounding at their cut-off
    would make honest workers fail their proofs.
    """
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=256)], ...], Field(max_length=16)
    ] = ()
    """Strings that end a completion. The trainer cuts the completion at the first one before scoring it.
    Workers know only token ids and keep generating, so stop strings save no time.
    """

    @model_validator(mode="after")
    def _group_fits_a_message(self) -> Self:
        if self.group_size * self.max_tokens > MAX_GROUP_TOKENS:
            raise ValueError(f"group_size × max_tokens may be at most {MAX_GROUP_TOKENS:,}")
        return self


class Training(Message):
    """The length of the run, the batch size, the AdamW optimizer and what trainers keep on disk."""

    steps: Annotated[int, Field(ge=1, le=10**9)] = 100
    """The number of optimizer steps in the run. Raise it to continue a run that has finished. TRL calls it
    `max_steps`, and verl `trainer.total_training_steps`.
    """
    groups_per_step: Annotated[int, Field(ge=1, le=4096)] = 8
    """The number of tasks in each step's batch, over all trainers, each with `sampling.group_size` rollouts.
    In TRL it is `per_device_train_batch_size` × `gradient_accumulation_steps` × devices / `num_generations`.
    verl calls it `data.train_batch_size`.
    """
    refills: Annotated[int, Field(ge=0, le=16)] = 0
    """How many times each place in the batch may be resampled with a new task when its group has zero
    variance, meaning that all of its rewards are equal. The step waits for the new groups, and keeps the last
    one whatever its rewards. This is DAPO's dynamic sampling with a bound on its cost, and verl's
    `algorithm.filter_groups`.
    """
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 1e-5
    """The peak learning rate. With a `[lora]` section, leaving it unset means 1e-4. TRL uses the same name,
    and verl calls it `actor.optim.lr`.
    """
    warmup_steps: Annotated[int, Field(ge=0, le=10**9)] = 0
    """The number of steps over which the learning rate rises linearly to its peak. Unlike TRL's
    `warmup_steps`, it cannot be a fraction of the run, and the first step's rate is above 0.
    """
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate changes after the warm-up. `linear` and `cosine` reach 0 just after the last
    step, so extending the run raises the rate again. TRL calls it `lr_scheduler_type`.
    """
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    """AdamW's weight decay. Unlike TRL's `weight_decay`, it applies to every trained tensor, including biases
    and norms.
    """
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    """The norm to which each step's gradient is clipped, as in TRL."""
    max_lag: Annotated[int, Field(ge=0, le=MAX_LAG)] = 1
    """The staleness of rollouts, in off-policy steps: how many versions older than the current policy the one
    that samples them is. 0 is on-policy, as TRL is by default, and higher values let workers generate while
    trainers learn. It has no effect in a share run.
    """
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    """The seed for the order of tasks, for sampling and for the stochastic rounding of weights. It cannot
    change once the run is created. It covers TRL's `seed` and `data_seed`.
    """
    checkpoint_every: Annotated[int, Field(ge=1, le=10**9)] = 10
    """The number of steps between checkpoints of the optimizer, like TRL's `save_steps`. Every step is on
    disk regardless, so a checkpoint only shortens the replay after a restart. At the default value,
    checkpoints that are slow to save are spaced further apart; any other value is followed exactly.
    """
    snapshot_every: Annotated[int, Field(ge=1, le=10**9)] = 50
    """The number of steps between snapshots, which are versions that peers keep whole. A peer that joins late
    downloads the newest snapshot and the patches since.
    """
    gradients: Literal["float32", "int8"] = "float32"
    """The format in which trainers send gradients to each other. `int8` sends a quarter of the bytes, and
    carries its rounding error into the next step. It matters only with several trainers.
    """
    micro_batch_tokens: Annotated[int, Field(ge=1, le=MAX_SEQUENCE)] | None = None
    """The number of tokens in each forward and backward pass, which shrinks by itself if memory runs out.
    Unset means 4,096 on a GPU, and 1,024 on a CPU or on a GPU that is short of memory; with `off_policy =
    "corrected"`, a CPU gets 384. It is like TRL's `per_device_train_batch_size`, but does not change the
    batch size. A trainer keeps the activations of several passes only in memory that it has to spare.
    """
    gradient_checkpointing: bool = False
    """Whether activations are always recomputed in the backward pass, as with TRL's `gradient_checkpointing`.
    If false, they are recomputed only in a pass of over twice `micro_batch_tokens`, or where they would
    not fit.
    """
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the backward pass, like TRL's `bf16`. `auto` is `bfloat16` on an NVIDIA GPU from
    Ampere on, and on a CPU with AVX-512 BF16 or AMX. A forward pass that verifies proofs always has float32's
    accuracy. The second one of `off_policy = "corrected"` uses autocast with `bfloat16`, and with `auto` on
    such a GPU unless `verification.numerics` is `exact`. In a run that rollswarm 0.1.0 created, `auto` is
    otherwise `float32`.
    """
    keep_rollouts: Annotated[int, Field(ge=1, le=10**9)] = 10**9
    """The least number of steps for which trainers keep a step's signed rollouts for audits, unless
    `--max-disk` needs the room. Older ones are deleted. Unset keeps them all, except in a run that rollswarm
    0.1.0 created, where it means 1,000.
    """
    off_policy: Literal["auto", "delayed", "corrected"] | None = None
    """How the run learns from rollouts of an older version. `delayed` takes the gradient at the version that
    sampled them, in the forward pass that verifies them, and applies it `max_lag` steps later; the importance
    ratio is then 1, so nothing is clipped. `corrected` takes it at the current version with a clipped
    importance ratio, which costs a second forward pass. `auto` is `delayed` up to a `max_lag` of 2. If unset,
    a new run gets `auto`, and an existing run keeps its value, which is `corrected` if rollswarm 0.1.0
    created it.
    """

    def delays_gradient(self, unset: Literal["auto", "corrected"]) -> bool:
        """Return whether a gradient is taken at the version that sampled. `unset` is the rule for None."""
        off_policy = self.off_policy or unset
        if off_policy == "auto":
            return self.max_lag <= MAX_DELAYED_LAG
        return off_policy == "delayed" or self.max_lag == 0

    def learning_rate_at(self, step: int) -> float:
        """Return the learning rate of `step`, which counts from 1.

        These are transformers' schedules, except that the warm-up does not spend step 1 at a rate of 0.
        """
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / max(self.steps - self.warmup_steps, 1)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * factors[self.schedule]


class RatioLimits(NamedTuple):
    """The limits on the importance ratio: a token's probability now, over that when it was sampled."""

    clip_low: float
    clip_high: float
    max_ratio: float


DEFAULT_RATIO_LIMITS = {
    "grpo": RatioLimits(0.2, 0.2, 4.0),
    "dapo": RatioLimits(0.2, 0.28, 4.0),
    "dr_grpo": RatioLimits(0.2, 0.2, 4.0),
    "cispo": RatioLimits(0.0, 0.0, 5.0),
    "gspo": RatioLimits(3e-4, 4e-4, math.inf),
}
"""The limits that each loss has where the run file sets none."""


class Loss(Message):
    """The policy-gradient loss, and the terms that are added to it."""

    name: Literal["grpo", "dapo", "dr_grpo", "cispo", "gspo"] = "dapo"
    """The loss, which TRL calls `loss_type`; `gspo` is TRL's `grpo` with
    `importance_sampling_level="sequence"`. `dapo` and `cispo` average over the batch's tokens, `grpo` and
    `gspo` over its rollouts, and `dr_grpo` divides the sum by rollouts × `sampling.max_tokens`.
    """
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    """How far below 1 the importance ratio is clipped. Unset means 0.2, or 3e-4 for `gspo`; `cispo` does not
    accept it. TRL calls it `epsilon`, and verl `actor.clip_ratio_low`.
    """
    clip_high: Annotated[float, Field(gt=0, le=1e3)] | None = None
    """How far above 1 the importance ratio is clipped. Unset means 0.28 for `dapo`, 0.2 for `grpo` and
    `dr_grpo`, and 4e-4 for `gspo`; `cispo` does not accept it. TRL calls it `epsilon_high`, and verl
    `actor.clip_ratio_high`.
    """
    max_ratio: Annotated[float, Field(gt=1, le=1e9)] | None = None
    """The cap on the importance ratio where the advantage is negative, which PPO's clip leaves unbounded; for
    `cispo`, the cap on every token's ratio. It must be at least 1 + `clip_high`, and unset means 4, or 5 for
    `cispo`, or no cap for `gspo`. TRL calls it `delta` (`epsilon_high` for `cispo`), and verl
    `actor.clip_ratio_c`.
    """
    scale_rewards: Literal["none", "group"] = "none"
    """With `group`, each advantage is divided by the standard deviation of its group's rewards. TRL uses the
    same name but defaults to `group`, and its `batch` is not supported. verl calls it
    `algorithm.norm_adv_by_std_in_grpo`.
    """
    kl: Annotated[float, Field(ge=0, le=1e3)] = 0.0
    """The weight of the KL penalty against the model that the run started from. Above 0 it costs a forward
    pass and, without LoRA, a second copy of the model on each trainer. TRL calls it `beta`, and verl
    `actor.kl_loss_coef`.
    """
    entropy: Annotated[float, Field(ge=-1e3, le=1e3)] = 0.0
    """The weight of the entropy bonus, with the entropy in nats. A negative weight is a penalty. TRL calls it
    `entropy_coef`, and verl `actor.entropy_coeff`.
    """
    mask_truncated: bool = False
    """Whether completions that were cut off at `sampling.max_tokens`, and episodes that did not finish, are
    left out of the loss. Their rewards still count towards their group's mean. TRL calls it
    `mask_truncated_completions`.
    """
    advantages: Literal["episode", "turn"] | None = None
    """What an advantage is given for. With `episode`, which unset means too, all of a rollout's tokens share
    one. With `turn`, a reply is credited only with the rewards that came for it or after it, less the group's
    mean of those. That needs an environment or an agent that rewards single turns.
    """

    @property
    def explicit_limits(self) -> list[str]:
        """The names of the limits that are set explicitly."""
        return [name for name in RatioLimits._fields if getattr(self, name) is not None]

    @property
    def limits(self) -> RatioLimits:
        """The limits in force: those that are set, and the loss's defaults for the others."""
        return DEFAULT_RATIO_LIMITS[self.name]._replace(
            **{name: getattr(self, name) for name in self.explicit_limits}
        )

    @model_validator(mode="after")
    def _every_limit_has_an_effect(self) -> Self:
        clips = [name for name in self.explicit_limits if name != "max_ratio"]
        if self.name == "cispo" and clips:
            raise ValueError(f"{clips[0]} means nothing for cispo, whose only limit is max_ratio")
        if 1 + self.limits.clip_high > self.limits.max_ratio:
            raise ValueError(
                f"clip_high ({self.limits.clip_high:g}) means nothing above max_ratio "
                f"({self.limits.max_ratio:g}). Keep max_ratio at 1 + clip_high or more"
            )
        return self


class Episodes(Message):
    """The limits on multi-turn episodes, for tasks that have tools, an environment or an agent."""

    max_turns: Annotated[int, Field(ge=1, le=MAX_TURNS)] = 8
    """The most replies that the model may give in one episode. Tool calls in the last reply are not run. It
    is TRL's `max_tool_calling_iterations` plus one. With an agent it counts requests, and unset means 64.
    """
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 20.0
    """The time limit, in seconds, for one call of a tool, of the environment, or of a function that generates
    a task from a seed. For an agent it limits the time without a request, and unset means 600.
    """
    max_observation: Annotated[int, Field(ge=16, le=1 << 20)] = 4000
    """The longest tool result or environment observation that the model reads, in characters. The middle of a
    longer one is cut out.
    """
    on_tool_failure: Literal["observe", "end"] = "observe"
    """What happens when a tool call fails. With `observe`, the model reads the error and continues. With
    `end`, the episode ends and is scored as it stands.
    """
    processes: Annotated[int, Field(ge=1, le=64)] = 4
    """The number of child processes that run tools and environments on each trainer, and again of those that
    run agents. A process runs one call of a tool or an environment at a time, and any number of agents.
    """
    max_concurrent: Annotated[int, Field(ge=1, le=1 << 20)] | None = None
    """The most environments and agents that each trainer has open at once. Further episodes wait for their
    turn. Unset means the rollouts of one step.
    """


class Curriculum(Message):
    """How the run chooses among the sources of a mix, and among the difficulty levels of generated tasks."""

    sources: Literal["weights", "advantage"] = "weights"
    """How each step's groups are divided among the sources of a mix. With `weights`, the shares follow the
    sources' weights. With `advantage`, a bandit (as in DUMP) tilts the weights towards the sources whose
    recent advantages are largest.
    """
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 0.1
    """The temperature of the bandit's softmax over sources; lower is greedier. It applies only with `sources
    = "advantage"`.
    """
    explore: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The fraction of groups that follow the plain weights rather than the bandit. It applies only with
    `sources = "advantage"`.
    """
    normalize: bool = True
    """Whether each source's advantages are divided by the running standard deviation of its rewards within
    groups, so that a source with large rewards does not drown out the others. It applies to a mix of two or
    more sources, unless `loss.scale_rewards` is `group`.
    """
    difficulty: Literal["adaptive", "uniform"] = "adaptive"
    """How levels are chosen for a source that has a `difficulty` range. With `adaptive`, the top level (the
    hardest in use) starts at the lowest and moves with the rewards, as in RLVE. With `uniform`, tasks come
    from the whole range from the start.
    """
    window: Annotated[int, Field(ge=1, le=10**6)] = 4
    """The number of levels from which an adaptive source draws tasks evenly: the top level and those just
    below it.
    """
    patience: Annotated[int, Field(ge=1, le=10**6)] = 8
    """The number of groups that are scored at the top level before their mean reward is compared with
    `raise_at` and `lower_at`.
    """
    raise_at: float = 0.9
    """The top level rises by one if the mean reward at that level is at least this. It is in the reward's own
    units, and the default suits rewards from 0 to 1.
    """
    lower_at: float = 0.0
    """The top level falls by one if the mean reward at that level is at most this. It is in the reward's own
    units, and must be below `raise_at`.
    """

    @model_validator(mode="after")
    def _thresholds_are_in_order(self) -> Self:
        if self.lower_at >= self.raise_at:
            raise ValueError(f"lower_at ({self.lower_at:g}) must be below raise_at ({self.raise_at:g})")
        return self


class SourceSpec(Message):
    """What every peer needs to know about a task source in order to plan a step."""

    name: SourceName
    weight: Weight = 1.0
    """The source's share of each step's groups, relative to the other sources' weights."""
    difficulty: tuple[Level, Level] | None = None
    """The source's lowest and highest levels, if it has levels."""

    def top_level(self, target: int, curriculum: "Curriculum") -> int:
        """Return the hardest level to draw from, given the curriculum's `target` level.

        The target is clamped, since an amendment may have left it outside the source's levels.
        """
        assert self.difficulty is not None
        low, high = self.difficulty
        return min(max(target, low), high) if curriculum.difficulty == "adaptive" else high


class Lora(Message):
    """A LoRA adapter to train in place of the whole model."""

    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    """The rank of the adapter's matrices. It cannot change once the run is created. peft calls it `r`."""
    alpha: Annotated[float, Field(gt=0, le=1e4)] = 32.0
    """The adapter's output is scaled by `alpha` / `rank`. It cannot change once the run is created. peft
    calls it `lora_alpha`.
    """
    targets: Annotated[
        tuple[Annotated[str, Field(pattern=r"^[\w.]{1,200}$")], ...], Field(max_length=MAX_TARGETS)
    ] = ()
    """The linear layers to adapt, each given by the end of its name, such as `v_proj` or `3.mlp.up_proj`.
    Unset means every linear layer of the language model except the output head.
    peft calls it `target_modules`.
    """


class Evaluation(Message):
    """How the run is evaluated on held-out tasks, which it never trains on."""

    tasks: Annotated[int, Field(ge=0, le=4096)] | None = None
    """The number of tasks to hold out, divided evenly among the sources of a mix. Unset means 128, or a tenth
    of a source's distinct prompts if that is fewer. 0 turns evaluation off.
    """
    every: Annotated[int, Field(ge=0, le=10**9)] = 20
    """The number of steps between evaluations, like TRL's `eval_steps`. They run beside training. The base
    model and the last step are always evaluated, and with 0 only they are. If it is unset, an existing run
    keeps its value.
    """


class Verification(Message):
    """How closely a worker's arithmetic must match the trainer's for its proofs to be accepted."""

    numerics: Numerics
    """The precision in which workers generate. `exact` is float32 everywhere. `fp16` lets workers' GPUs use
    float16, and `bf16` lets them use bfloat16.
    """
    logit_error: ToleranceValue
    """The largest mean difference between a worker's logits and the trainer's in a long completion. A
    completion of n tokens is allowed 1 + 3/√n times as much.
    """
    margin: ToleranceValue
    """The most, in logits, by which a sampled token may trail the token that the trainer's logits give with
    the same sampling seed.
    """
    pooled_error: ToleranceValue
    """The mean logit error that a worker must stay under over many groups. It catches weights that are only
    slightly wrong.
    """
    pooled_loss: ToleranceValue
    """The mean amount, in logits for each token, by which a worker's tokens may trail the trainer's over many
    groups. It catches sampling that is only slightly biased.
    """
    max_drift: Drift | None = None
    """The largest factor by which trainers may widen the tolerances as honest errors grow during training. A
    recipe without it, as from rollswarm 0.1.0, keeps them fixed.
    """

    @property
    def tolerances(self) -> dict[str, float]:
        """The four tolerances, as the fields of a `verify.Tolerance`."""
        return self.model_dump(exclude={"numerics", "max_drift"})

    def widened(self, drift: float) -> Self:
        """Scale the tolerances by `drift`, up to the ceiling, as `Tolerance.scaled` does."""
        factor = min(drift, self.max_drift or 1.0)
        bounds = {name: factor * bound for name, bound in self.tolerances.items()}
        return self.model_copy(update=bounds | {"pooled_loss": factor * bounds["pooled_loss"]})


class Access(Message):
    """Who may take part in the run."""

    private: bool = False
    """Whether the run is closed to all but its owner, its trainers and the workers that the owner admits with
    `rollswarm admit`. If false, anyone with the invite can download the model and join as a worker.
    """


class Share(Message):
    """How a learner in a share run, where each peer trains its own model, uses the other learners' groups."""

    groups: Annotated[int, Field(ge=0, lt=4096)] | None = None
    """The most groups in each step that may come from other learners; the learner's own make up any
    shortfall. It must be below `training.groups_per_step`, and unset means half of that.
    """
    per_sender: Annotated[int, Field(ge=1, lt=4096)] | None = None
    """The most groups in each step that may come from any one learner. Unset means half of `groups`, rounded
    up.
    """
    accept: Accept = "verified"
    """Which groups from other learners are accepted. `verified` checks each group's proof against a copy of
    its sender's model. `signed` skips the proofs and holds no other model, so any peer can have this learner
    train on any text.
    """
    max_surprise: Annotated[float, Field(ge=0, le=1e3)] = 8.0
    """A filter against poisoned rollouts, in nats. A shared rollout is dropped if, under this learner's
    policy, any token's surprisal exceeds the entropy at its position by more than this. A higher value lets
    in more varied wording, and more of a poisoner's text too.
    """
    hold_gb: Annotated[float, Field(ge=0, le=1e5)] | None = None
    """The most gigabytes of other learners' bfloat16 weights and tokenizers that this learner holds to verify
    their groups. They take twice that in memory, and up to six times on disk. Unset means 1, or the size of
    the learner's own model if that is larger.
    """
    wait_for: Annotated[int, Field(ge=0, le=8)] = 0
    """The number of other learners to wait for before the first step."""

    def quota(self, training: Training) -> tuple[int, int]:
        """Return how many groups a step may take from other learners: in total, and from each sender."""
        groups = training.groups_per_step // 2 if self.groups is None else self.groups
        per_sender = self.per_sender or math.ceil(groups / 2)
        return groups, min(per_sender, groups)

    def hold_bytes(self, own_model_bytes: int) -> int:
        """Return how many bytes of other learners' models this one may hold."""
        return max(10**9, own_model_bytes) if self.hold_gb is None else int(1e9 * self.hold_gb)


class Fingerprint(Message):
    """The name and hash of something that only trainers hold, such as the tasks or a reward's code."""

    name: Annotated[str, Field(max_length=1024)]
    digest: Hash

    def __str__(self) -> str:
        return f"{self.name} ({self.digest.hex()[:12]})"


class Recipe(Message):
    """All the settings of a run that peers replicate. Data and code appear only as fingerprints."""

    tasks: Fingerprint
    rewards: Annotated[tuple[Fingerprint, ...], Field(max_length=64)]
    sampling: Sampling
    training: Training
    eval: Evaluation
    verification: Verification
    access: Access = Access()
    loss: Loss = Loss()
    loss_function: Fingerprint | None = None
    """The custom loss that `loss.use` names, if any."""
    share: Share | None = None
    """Set in the chain of a learner in a share run, and None in any other."""
    episodes: Episodes = Episodes()
    curriculum: Curriculum = Curriculum()
    sources: Annotated[tuple[SourceSpec, ...], Field(max_length=MAX_SOURCES)] = ()
    """The task sources. Empty if the run has a single source with no difficulty levels."""
    agent_sources: Annotated[tuple[SourceName, ...], Field(max_length=MAX_SOURCES)] | None = None
    """The sources that have an agent, if any do. An audit holds the episodes of others to stricter rules."""
    name: RunName | None = None
    description: Description | None = None
    """What the owner says of the run, as does `name`. Both may hold any character, so a view escapes them."""

    @model_validator(mode="after")
    def _some_source_is_drawn(self) -> Self:
        if self.sources and not any(source.weight for source in self.sources):
            raise ValueError("every source has the weight 0")
        return self

    @property
    def trains_in_one_pass(self) -> bool:
        """Whether a group's gradient is taken at the version that sampled, in the pass that verifies it."""
        return self.share is None and self.training.delays_gradient(unset="corrected")

    def source_shares(self, bandit_factors: list[float]) -> list[float]:
        """Return each source's share of a step's groups, not normalized.

        A share is the source's weight, times its factor if the bandit is on.
        """
        weights = [source.weight for source in self.sources]
        tilted = [weight * factor for weight, factor in zip(weights, bandit_factors, strict=True)]
        return tilted if self.curriculum.sources == "advantage" and any(tilted) else weights
