"""Generation with proofs: the `Engine` interface, and an engine for any device that transformers runs on."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from ..errors import Float16Overflow, NodeError, TransientError, describe_error
from ..policy.memory import is_out_of_memory, release_cached_memory
from ..policy.memory_plan import CPU_MAX_ROWS, GPU_MAX_ROWS
from ..policy.model import Policy
from ..records import Completion, Job, unpack_ids
from .batch import BatchLimits, DecodeBatch, NonFiniteLogits, Request
from .decoders import CacheCapacity, Decoder, PaddedDecoder, choose_decoder
from .kept_rows import KeptRows
from .prefix_cache import PrefixCache

_MAX_BATCHES_TO_WAIT = 64
_KEPT_SHARE = 1 / 2
"""The most of the KV cache's budget that a batch of episodes leaves to the rows of earlier turns."""

ProgressCallback = Callable[[int, int], None]
"""A callback that is given the amount of work done, and the total."""
FinishedJob = tuple[Job, tuple[Completion, ...]]
"""A job, and a completion for each of its rows."""

log = logging.getLogger(__name__)


class Engine(ABC):
    """A generator of completions, with proofs, from a policy's weights. Use it on the model thread only."""

    max_rows: int
    """Its batch size: the most rows that it generates at once."""

    def rows_at_once(self, row_tokens: int) -> int:
        """Return how many rows it can generate at once, if each may be `row_tokens` long."""
        return self.max_rows

    def slow_paths(self) -> list[str]:
        """Say where the model's architecture makes it slower. The policy must have its weights."""
        return []

    def policy_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype that the policy must compute in, for this engine to generate in `dtype`."""
        return dtype

    def close(self) -> None:  # noqa: B027 (most engines hold nothing between batches)
        """Free the engine's own memory. The policy keeps its weights."""

    @abstractmethod
    def stream(self, waiting: deque[Job], progress: ProgressCallback) -> Iterator[FinishedJob]:
        """Pop jobs from the left as there is room, and yield each when it is done, until none is left.

        Meanwhile, another thread may add jobs to `waiting`, or withdraw them. In float16, a logit that is not
        finite raises Float16Overflow.
        """

    def generate(
        self, jobs: Sequence[Job], progress: ProgressCallback = lambda done, total: None
    ) -> list[tuple[Completion, ...]]:
        """Generate all of `jobs`, and return their completions in the same order."""
        answers = {id(job): completions for job, completions in self.stream(deque(jobs), progress)}
        return [answers[id(job)] for job in jobs]


class TransformersEngine(Engine):
    """An engine that runs the policy's own model, with continuous batching across jobs.

    Between two decode steps the model is unmodified, and may be used for other passes. Its weights must not
    change while any row is unfinished. The finished rows of jobs that may continue are kept until `close`,
    as far as they fit.
    """

    def __init__(
        self, policy: Policy, free_memory: Callable[[], None] = lambda: None, *, keeps_rows: bool = True
    ) -> None:
        """`free_memory` is called when memory runs out, to free what others hold only for speed."""
        self._keeps_rows = keeps_rows
        self._kept_rows = PrefixCache()
        self._free_memory = free_memory
        self.max_rows = CPU_MAX_ROWS if policy.device.type == "cpu" else GPU_MAX_ROWS
        self._policy = policy
        self._decoder_types: dict[torch.dtype, type[Decoder]] = {}
        self._backoff = _BatchBackoff()
        self.should_end_row: Callable[[Request, Sequence[int]], bool] | None = None
        """For serving: it is shown each unfinished row's tokens after every step, and may end the row."""

    @property
    def decoder(self) -> type[Decoder]:
        """The fastest decoder class that is correct for the model, in the dtype that it computes in."""
        dtype = self._policy.model.dtype
        if dtype not in self._decoder_types:
            self._decoder_types[dtype] = choose_decoder(self._policy)
        return self._decoder_types[dtype]

    def slow_paths(self) -> list[str]:
        if self.decoder.shares_prompts:
            return []
        what = "has no KV cache here, so each token repeats the whole sequence. That is far"
        if self.decoder is PaddedDecoder:
            what = "generates without prefix sharing or continuous batching. That is"
        return [f"This architecture ({self._policy.config.model_type}) {what} slower. The log says why."]

    def rows_at_once(self, row_tokens: int) -> int:
        return max(self._limits().rows_within(CacheCapacity(row_tokens=row_tokens), shares_prompts=True), 1)

    def close(self) -> None:
        self._kept_rows.drop()

    def stream(self, waiting: deque[Job], progress: ProgressCallback) -> Iterator[FinishedJob]:
        queue = _RequestQueue(waiting)
        while group := queue.peek():
            batch = self._new_batch(group[0])
            queue.fill(batch)
            while batch:
                finished = self._step(batch, queue)
                if finished is None:
                    break
                if self.should_end_row is not None:
                    batch.end_rows(self.should_end_row)
                tokens_done = queue.admitted_tokens - batch.tokens_left
                progress(tokens_done, queue.admitted_tokens + queue.waiting_tokens)
                for request, completion in finished:
                    job = request.job
                    request.completions[request.index] = completion
                    if len(request.completions) == len(job.rows):
                        yield job, tuple(request.completions[index] for index in range(len(job.rows)))
                # An empty batch is not refilled: the weights may have changed, and its KV cache be stale.
                if batch:
                    queue.fill(batch)
            else:
                self._backoff.record_success()
            del batch  # With its KV cache.
            release_cached_memory(self._policy.device)

    def _limits(self, reserved_bytes: int = 0) -> BatchLimits:
        plan = self._policy.plan
        rows = min(self.max_rows, self._backoff.max_rows or self.max_rows)
        cache_tokens = (plan.cache_bytes - reserved_bytes) // self._policy.cache_token_bytes
        return BatchLimits(rows, cache_tokens, plan.passes.prefill_tokens)

    def _new_batch(self, first: Request) -> DecodeBatch:
        decoder = self._new_decoder()
        if decoder.can_keep_rows and self._keeps_rows:
            decoder.kept = KeptRows(self._policy, self._kept_rows)
        else:
            self._kept_rows.drop()
        reserved_bytes = 0
        if first.job.may_continue:
            # Kept rows save prefills, and a larger batch saves decode steps.
            prompt_tokens = len(unpack_ids(first.row.prompt))
            share = _KEPT_SHARE * prompt_tokens / (prompt_tokens + first.row.limit)
            reserved_bytes = min(self._kept_rows.size, int(share * self._policy.plan.cache_bytes))
        return DecodeBatch(decoder, first.job, self._limits(reserved_bytes))

    def _new_decoder(self, *, is_retry: bool = False) -> Decoder:
        """Start a batch's decoder. Choosing its class runs the model, which gets two tries for memory."""
        try:
            return self.decoder(self._policy)
        except Exception as error:
            if is_retry or not is_out_of_memory(error):
                raise _generation_error(error) from None
        self._kept_rows.back_off()
        return self._new_decoder(is_retry=True)

    def _step(self, batch: DecodeBatch, queue: "_RequestQueue") -> list[tuple[Request, Completion]] | None:
        """Run one decode step, and return the rows that finished.

        If memory runs out, halve the batch size, requeue the rows and return None. Then drop the batch.
        """
        try:
            return batch.step()
        except NonFiniteLogits as error:
            if self._policy.model.dtype == torch.float16:
                raise Float16Overflow from None
            raise _generation_error(error) from None
        except Exception as error:
            if not is_out_of_memory(error) or self._backoff.is_exhausted:
                raise _generation_error(error) from None
        self._free_memory()
        self._kept_rows.back_off()
        self._backoff.record_failure(batch.capacity.rows)
        log.info("out of memory; retrying with a batch of %d rows", self._backoff.max_rows)
        queue.put_back(batch.requests)
        return None


class _BatchBackoff:
    """A limit on the batch size after memory has run out. It lifts again, since the cause may have passed.

    A failure costs a batch's work. So whenever a raised limit fails, the next raise waits twice as long.
    """

    def __init__(self) -> None:
        self.max_rows: int | None = None
        self._batches_to_wait = 1
        self._batches_done = 0
        self._was_raised = False
        self.is_exhausted = False
        """Whether the last batch failed with a single row, so that this one is its last try."""

    def record_failure(self, rows: int) -> None:
        """Halve the batch, which ran out of memory with `rows`."""
        self.max_rows = max(rows // 2, 1)
        self.is_exhausted = rows == 1
        if self._was_raised:
            self._batches_to_wait = min(2 * self._batches_to_wait, _MAX_BATCHES_TO_WAIT)
        self._was_raised = False
        self._batches_done = 0

    def record_success(self) -> None:
        """Count a batch that ran to its end, and double the limit if that is due."""
        self._batches_done += 1
        self.is_exhausted = False
        if self.max_rows and self._batches_done >= self._batches_to_wait:
            self.max_rows = 2 * self.max_rows if self.max_rows < GPU_MAX_ROWS else None
            self._was_raised = True
            self._batches_done = 0


class _RequestQueue:
    """The rows that wait for a batch, grouped by prompt. A job leaves `waiting` only when its turn comes."""

    def __init__(self, waiting: deque[Job]) -> None:
        self._waiting = waiting
        self._groups: deque[list[Request]] = deque()
        self.admitted_tokens = 0
        """The sum of the token limits of the rows that batches have taken."""
        self.waiting_tokens = 0
        """The sum of the token limits of the rows that wait."""
        self._counted_jobs = 0
        """How many jobs were waiting when `waiting_tokens` was last summed."""

    def peek(self) -> list[Request] | None:
        """Return the next group without removing it, or None if nothing waits."""
        if not self._groups:
            job = pop_job(self._waiting)
            if job is None:
                return None
            completions: dict[int, Completion] = {}
            requests = [Request(job, index, completions) for index in range(len(job.rows))]
            self._groups += _group_by_prompt(requests)
        return self._groups[0]

    def fill(self, batch: DecodeBatch) -> None:
        """Move rows into a batch, in order, for as long as it admits them."""
        admitted_before = self.admitted_tokens
        while batch.is_open:
            group = self.peek()
            if group is None:
                break
            count = batch.admit(group)
            if count == 0:
                break
            self.admitted_tokens += sum(request.row.limit for request in group[:count])
            del group[:count]
            if not group:
                self._groups.popleft()
        if self.admitted_tokens > admitted_before or len(self._waiting) != self._counted_jobs:
            self._counted_jobs = len(self._waiting)
            self.waiting_tokens = sum(request.row.limit for group in self._groups for request in group)
            self.waiting_tokens += sum(row.limit for job in self._waiting.copy() for row in job.rows)

    def put_back(self, requests: Sequence[Request]) -> None:
        """Return admitted rows to the front of the queue, to be generated again from their start."""
        self.admitted_tokens -= sum(request.row.limit for request in requests)
        self._groups.extendleft(reversed(_group_by_prompt(requests)))


def _group_by_prompt(requests: Iterable[Request]) -> list[list[Request]]:
    """Group the requests that have the same job and the same prompt."""
    groups: dict[tuple[int, bytes], list[Request]] = {}
    for request in requests:
        groups.setdefault((id(request.job), request.row.prompt), []).append(request)
    return list(groups.values())


def pop_job(waiting: deque[Job]) -> Job | None:
    """Pop the first job, or return None. It is atomic, since another thread may withdraw jobs."""
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _generation_error(error: Exception) -> NodeError:
    """Log why generation failed, and return the error to show to the user."""
    if isinstance(error, Float16Overflow):  # It is no fault, and callers go on in another dtype.
        return error
    log.error("generation failed", exc_info=error)
    if is_out_of_memory(error):
        return TransientError(
            "Even one row (a single completion) takes more memory than this node has, or said it would use. "
            "Free some memory, or use a --device that has more."
        )
    if isinstance(error, NodeError):
        return error
    return TransientError(f"The run's model fails to run ({describe_error(error)}).")
