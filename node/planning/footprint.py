"""The memory that a role's tensors take at their peak, if every completion reaches its limit.

The factors count the tensors that exist at once. `benchmarks/memory` compares the results with real peaks.
"""

from dataclasses import dataclass, replace
from typing import Self

from ..config.settings import Settings
from ..inference.attention import PREFILL_CHUNK
from ..inference.batch import PROMPT_SHARE
from ..inference.packing import NO_GRAD_PACK_TOKENS
from ..inference.tree_attention import LARGE_BLOCK
from ..policy.memory_plan import CPU_MAX_ROWS, GPU_MAX_ROWS, KEPT_CHUNKS, MemoryPlan
from ..policy.products import CONVERTED_VALUES
from ..policy.shape import ModelShape
from ..recipe import Recipe
from ..records import unpack_ids
from ..run.folder import Run
from ..tasks.max_tokens import PREFERRED_MAX_TOKENS

ASSUMED_PROMPT_TOKENS = 512
_ASSUMED_EVAL_TASKS = 128
_GROUPS_IN_FLIGHT = 2
"""One is verified while the other is scored. A slower reward makes it more, within the plan's budget."""
_FLOAT32 = 4
_BFLOAT16 = 2
_OPTIMIZER_PARTS = 3
"""The master weights and AdamW's two moments."""


@dataclass(frozen=True)
class Workload:
    """The settings of a run that decide how much memory it takes, beside its model."""

    completion_tokens: int
    prompt_tokens: int = ASSUMED_PROMPT_TOKENS
    group_size: int = 8
    groups_per_step: int = 8
    eval_tasks: int = _ASSUMED_EVAL_TASKS
    pack_tokens: int | None = None
    always_checkpoints: bool = False
    trains_in_one_pass: bool = True
    sends_int8: bool = False
    needs_reference: bool = False
    allows_bfloat16: bool = False
    """Whether a worker's GPU may compute in bfloat16 or float16, which take the same memory."""

    @classmethod
    def of(
        cls, settings: Settings | Recipe, shape: ModelShape, prompt_tokens: int = ASSUMED_PROMPT_TOKENS
    ) -> Self:
        """Read a run file's settings, or a run's recipe. The lengths are cut to fit the model's context."""
        completion_tokens = settings.sampling.max_tokens
        if isinstance(settings, Settings) and settings.mode == "joint" and not settings.sets_max_tokens:
            completion_tokens = max(min(PREFERRED_MAX_TOKENS, shape.context // 4), completion_tokens)
        completion_tokens = max(min(completion_tokens, shape.context - 1), 1)
        training = settings.training
        return cls(
            completion_tokens=completion_tokens,
            prompt_tokens=max(min(prompt_tokens, shape.context - completion_tokens), 1),
            group_size=settings.sampling.group_size,
            groups_per_step=training.groups_per_step,
            eval_tasks=_ASSUMED_EVAL_TASKS if settings.eval.tasks is None else settings.eval.tasks,
            pack_tokens=training.micro_batch_tokens,
            always_checkpoints=training.gradient_checkpointing,
            trains_in_one_pass=_trains_in_one_pass(settings),
            sends_int8=training.gradients == "int8",
            needs_reference=settings.loss.kl > 0,
            allows_bfloat16=settings.verification.numerics != "exact",
        )

    @classmethod
    def of_run(cls, run: Run, shape: ModelShape) -> Self:
        """Read a run's recipe. A worker has no tasks, so it goes by the prompts of the manifest's probe."""
        prompts = (unpack_ids(row.prompt) for job in run.manifest.probe.jobs for row in job.rows)
        return cls.of(run.state.recipe, shape, max([ASSUMED_PROMPT_TOKENS, *map(len, prompts)]))

    @property
    def group_tokens(self) -> int:
        """The tokens of one group, with its prompt counted once."""
        return self.prompt_tokens + self.group_size * self.completion_tokens


def _trains_in_one_pass(settings: Settings | Recipe) -> bool:
    if isinstance(settings, Recipe):
        return settings.trains_in_one_pass
    return settings.share is None and settings.training.delays_gradient(unset="auto")


@dataclass(frozen=True)
class Footprint:
    """A process's tensors at their peak, in bytes."""

    weights: int
    working: int
    """Activations, logits and the KV cache."""
    gradient: int = 0
    optimizer: int = 0
    """0 if it is in host memory."""
    host: int = 0
    """What is in host memory even if the policy is on a GPU."""

    @property
    def device(self) -> int:
        """All that is on the policy's device."""
        return self.weights + self.working + self.gradient + self.optimizer

    def sharded(self, ranks: int) -> Self:
        """Return one rank's footprint, if the weights, the gradient and the optimizer are sharded."""
        parts = {name: getattr(self, name) // ranks for name in ("weights", "gradient", "optimizer")}
        return replace(self, **parts)


@dataclass(frozen=True)
class Footprints:
    """The footprints of one model and workload, on a CPU or on a GPU."""

    shape: ModelShape
    workload: Workload
    on_gpu: bool
    fills_cache: bool = False
    """Whether an engine uses all of its cache budget, as it does when it keeps the rows of episodes."""

    @property
    def worker_itemsize(self) -> int:
        """The bytes of each value that a worker computes with."""
        return _BFLOAT16 if self.on_gpu and self.workload.allows_bfloat16 else _FLOAT32

    def cache_for(self, rows: int, itemsize: int = _FLOAT32) -> int:
        """Return the least cache budget with which an engine generates `rows` completions of one prompt."""
        completions = rows * self.workload.completion_tokens
        tokens = completions + self.workload.prompt_tokens
        if rows > 1:
            tokens = max(tokens, int(completions / (1 - PROMPT_SHARE)) + 1)
        return tokens * self.shape.cache_per_token * itemsize

    def worker(self, plan: MemoryPlan) -> Footprint:
        """Return the footprint of generating a step's rollouts."""
        workload = self.workload
        rows = workload.groups_per_step * workload.group_size
        working = self._generating(plan, rows, workload.group_size, self.worker_itemsize)
        return Footprint(self._weights(plan), working)

    def trainer(self, plan: MemoryPlan) -> Footprint:
        """Return the footprint of verifying, training and evaluating."""
        shape = self.shape
        weights = self._weights(plan)
        if self.workload.needs_reference and not shape.adapter:
            weights *= 2
        evaluating = self._generating(plan, max(self.workload.eval_tasks, 1), 1, _FLOAT32)
        optimizer = _OPTIMIZER_PARTS * _FLOAT32 * shape.trained
        return Footprint(
            weights=weights,
            working=max(self._training(plan), self._verifying(plan), evaluating),
            gradient=_FLOAT32 * shape.trained * (2 if plan.second_gradient else 1),
            optimizer=0 if plan.host_optimizer else optimizer,
            host=self._patching() + (optimizer if plan.host_optimizer else 0),
        )

    def beside_passes(self) -> int:
        """Return what the end of a step takes on the device, while the next step's graphs are kept."""
        shape = self.shape
        rounding = 0 if shape.adapter else 4 * _BFLOAT16 * shape.largest_tensor
        error_feedback = 2 * _FLOAT32 * shape.trained if self.workload.sends_int8 else 0
        return rounding + error_feedback

    def _weights(self, plan: MemoryPlan) -> int:
        shape = self.shape
        if not plan.compact:
            return _FLOAT32 * (shape.weights + shape.adapter)
        converted = min(CONVERTED_VALUES["gpu" if self.on_gpu else "cpu"], shape.largest_tensor)
        return _BFLOAT16 * shape.weights + _FLOAT32 * (shape.adapter + converted)

    def _patching(self) -> int:
        """The largest tensor's old and new bits, and the positions of its changes. An adapter's are small."""
        return 0 if self.shape.adapter else 2 * _BFLOAT16 * self.shape.largest_tensor

    def _generating(self, plan: MemoryPlan, rows: int, rows_per_prompt: int, itemsize: int) -> int:
        """The KV cache, with the larger of a prefill's and a decode step's temporaries."""
        shape = self.shape
        prompt = self.workload.prompt_tokens
        completion = self.workload.completion_tokens
        token_bytes = shape.cache_per_token * itemsize
        rows_that_fit = int(plan.cache_bytes / token_bytes / (completion + prompt / rows_per_prompt))
        rows = max(min(rows, rows_that_fit, GPU_MAX_ROWS if self.on_gpu else CPU_MAX_ROWS), 1)
        prompts = -(-rows // rows_per_prompt)
        cache = (rows * completion + prompts * prompt) * token_bytes

        prefilled = max(min(prompts * prompt, plan.passes.prefill_tokens), prompt)
        prefill = prefilled * self._layer_temporaries() * itemsize
        prefill += 3 * _FLOAT32 * shape.heads * min(PREFILL_CHUNK, prompt) * prompt
        decode = _FLOAT32 * rows * 3 * max(shape.vocabulary, shape.heads * (prompt + completion))
        growing = cache // shape.cached_layers
        if self.fills_cache:
            cache = max(cache, plan.cache_bytes)
        return cache + max(prefill, decode + growing)

    def _training(self, plan: MemoryPlan) -> int:
        """A pack's activations, with the larger of what the head's and a layer's backward passes add."""
        shape = self.shape
        workload = self.workload
        if workload.trains_in_one_pass:
            budget = workload.pack_tokens or plan.passes.group_pack_tokens
            tokens = self._pack_tokens(budget, groups=1)
        else:
            budget = workload.pack_tokens or plan.passes.pack_tokens
            tokens = self._pack_tokens(budget, workload.groups_per_step)
        recompute = workload.always_checkpoints or plan.needs_recompute(shape, tokens, budget)
        kept = shape.activation_bytes(tokens, recompute=recompute)
        layer = shape.layer_activation_bytes(tokens)
        layer_backward = 5 * layer // 4 + self._attention_temporaries(tokens) if recompute else layer // 2
        if workload.trains_in_one_pass:  # Several packs wait for their rewards, as far as there is room.
            packs = min(_GROUPS_IN_FLIGHT, workload.groups_per_step) * -(-workload.group_tokens // tokens)
            graph = plan.graph_bytes(shape, tokens, recompute=recompute)
            fitting = packs if plan.activation_bytes is None else plan.activation_bytes // graph
            kept += graph * max(min(packs, fitting) - 1, 0)
        head_backward = self._chunk(plan, tokens) * (KEPT_CHUNKS + 3)
        # A weight's gradient is made whole before it is added to the sum, and a tied weight has two.
        new_gradients = 0 if shape.adapter else 2 * _FLOAT32 * shape.largest_tensor
        return kept + new_gradients + max(head_backward, layer_backward)

    def _verifying(self, plan: MemoryPlan) -> int:
        tokens = self._pack_tokens(max(plan.passes.pack_tokens, NO_GRAD_PACK_TOKENS), groups=1)
        layer = _FLOAT32 * tokens * self._layer_temporaries() + self._attention_temporaries(tokens)
        return max(layer, 4 * self._chunk(plan, tokens))

    def _pack_tokens(self, budget: int, groups: int) -> int:
        """The size of the largest pack. One with a long prompt exceeds the budget, so that it is shared."""
        workload = self.workload
        prompt = workload.prompt_tokens
        limit = max(budget, 2 * prompt + workload.completion_tokens)
        if limit < workload.group_tokens:
            return limit - (limit - prompt) % workload.completion_tokens
        return min(limit, groups * workload.group_tokens)

    def _chunk(self, plan: MemoryPlan, tokens: int) -> int:
        """One chunk of logits."""
        return _FLOAT32 * min(plan.passes.chunk_logits, tokens * self.shape.vocabulary)

    def _layer_temporaries(self) -> int:
        """The values that exist at once for each token in a layer without gradients. Its MLP has the most."""
        shape = self.shape
        return (4 if shape.adapter else 3) * shape.mlp_width + 4 * shape.hidden

    def _attention_temporaries(self, tokens: int) -> int:
        """One block's mask, and its keys and values for every head."""
        keys = min(tokens, self.workload.prompt_tokens + self.workload.completion_tokens + LARGE_BLOCK)
        return keys * (6 * LARGE_BLOCK + 2 * _FLOAT32 * self.shape.query_width)
