"""Continuous batching: the rows that are being generated together, which may join and end at any step.

A *row* is one completion that a job asks for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from ...verify import dice, draw, prove
from ..errors import NodeError
from ..records import Completion, Job, Row, pack_ids, unpack_ids
from .decoders import CacheCapacity, Decoder, Prompt

GREEDY = 0.0
"""The temperature of a job that takes the likeliest token. No lease can have it, since it has no proof."""

PROMPT_SHARE = 1 / 8
"""The part of the KV cache that is kept for prompts, so that a longer one need not wait for rows to end."""

_ROW_STATE = np.dtype(
    [
        ("request", object),
        ("key", np.int64, 2),  # Its sampling seed.
        ("prompt", np.int64),  # A number that the rows which were admitted with it share.
        ("branch", np.int64),  # Its branch in the decoder, or at first its index in `_new_prompts`.
        ("token", np.int64),  # The last token that it sampled.
        ("length", np.int64),  # How many tokens it has sampled.
        ("limit", np.int64),
    ]
)
_SAMPLED_TOKEN = np.dtype([("token", np.int64), ("logit", np.float32)])


class NonFiniteLogits(NodeError):
    """A sampled token's logit is infinite or NaN, so no proof can be made."""


@dataclass(frozen=True, eq=False)
class Request:
    """One row of a job, on its way through an engine."""

    job: Job
    index: int
    completions: dict[int, Completion] = field(repr=False)
    """The completions of the job's finished rows, by index. All of a job's requests share this dictionary."""

    @property
    def row(self) -> Row:
        """The row's prompt, sample number and token limit."""
        return self.job.rows[self.index]


@dataclass(frozen=True)
class BatchLimits:
    """What bounds a batch's memory."""

    rows: int
    cache_tokens: int
    """The most tokens that its KV cache may have room for. So a batch of longer sequences has fewer rows."""
    prefill_tokens: int
    """The most prompt tokens to prefill in one step. Further prompts wait."""

    def rows_within(self, capacity: CacheCapacity, shares_prompts: bool) -> int:
        """Return how many rows fit, if the prompts and the rows are as long as in `capacity`."""
        if not shares_prompts:
            return min(self.cache_tokens // (capacity.prompt_tokens + capacity.row_tokens), self.rows)
        for_prompts = max(capacity.prompts * capacity.prompt_tokens, int(PROMPT_SHARE * self.cache_tokens))
        if capacity.prompts == 1 and capacity.prompt_tokens > self.cache_tokens:
            # No batch can hold this prompt within the budget. Its rows share it, rather than repeat it.
            for_prompts = self.cache_tokens // 2
        return min(max(self.cache_tokens - for_prompts, 0) // capacity.row_tokens, self.rows)


class DecodeBatch:
    """Rows that are decoded together, all with one temperature and one set of stop ids.

    Rows whose tokens are the same so far share a branch of the decoder, and so are computed once.
    """

    def __init__(self, decoder: Decoder, first_job: Job, limits: BatchLimits) -> None:
        self._decoder = decoder
        self._limits = limits
        self._temperature = first_job.temperature
        self._stop_ids = first_job.stop_ids
        self.capacity = CacheCapacity()
        self._rows = np.zeros(0, _ROW_STATE)
        self._sampled = np.zeros((0, 0), _SAMPLED_TOKEN)
        """[rows, tokens]: each sampled token, with its logit for the proof."""
        self._new_prompts: list[Prompt] = []
        """The prompts that the next step will prefill. Their rows come last in `_rows`."""
        self._kept_tokens = 0
        """How many of those prompts' tokens were found among the rows of earlier turns."""

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def requests(self) -> list[Request]:
        """The requests of the unfinished rows."""
        return self._rows["request"].tolist()

    @property
    def tokens_left(self) -> int:
        """The most tokens that the unfinished rows may still sample."""
        return int((self._rows["limit"] - self._rows["length"]).sum())

    @property
    def is_open(self) -> bool:
        """Whether the batch may take more rows."""
        has_begun = self._rows["length"].any()
        return len(self) < self._limits.rows and (self._decoder.supports_continuous_batching or not has_begun)

    def admit(self, group: Sequence[Request]) -> int:
        """Add the first rows of a group that shares one job and one prompt, and return how many.

        An empty batch always takes at least one.
        """
        job = group[0].job
        prompt = unpack_ids(group[0].row.prompt)
        capacity = CacheCapacity(
            prompts=max(self.capacity.prompts, len(np.unique(self._rows["prompt"])) + 1),
            prompt_tokens=max(self.capacity.prompt_tokens, len(prompt)),
            rows=self.capacity.rows,
            row_tokens=max(self.capacity.row_tokens, *(request.row.limit for request in group)),
        )
        most_rows = self._limits.rows_within(capacity, self._decoder.shares_prompts)
        can_grow = most_rows >= capacity.rows  # The cache's slots cannot be taken away again.
        count = min(most_rows - len(self), len(group)) if can_grow else 0
        if len(self) and self._must_wait(group, count, most_rows):
            return 0
        group = group[: max(count, 1)]
        capacity = replace(capacity, rows=max(capacity.rows, len(self) + len(group)))
        kept_tokens = 0
        kept = self._decoder.kept if job.may_continue else None
        if kept:
            kept.open()
            kept_tokens = kept.find(prompt).length
        if (
            self._new_prompts
            and self._prefill_with(prompt, kept_tokens, capacity) > self._limits.prefill_tokens
        ):
            return 0
        if kept:
            kept.begin_turn(prompt)

        new_rows = np.zeros(len(group), _ROW_STATE)
        new_rows["request"] = group
        new_rows["limit"] = [request.row.limit for request in group]
        new_rows["key"] = dice(job.nonce, [request.row.sample for request in group]).numpy()
        new_rows["prompt"] = self._rows["prompt"].max(initial=0) + 1
        new_rows["branch"] = len(self._new_prompts)
        self._rows = np.concatenate([self._rows, new_rows])
        old_sampled = self._sampled
        self._sampled = np.zeros((len(self), capacity.row_tokens), _SAMPLED_TOKEN)
        self._sampled[: len(old_sampled), : old_sampled.shape[1]] = old_sampled
        self._new_prompts.append(prompt)
        self._kept_tokens += kept_tokens
        self.capacity = capacity
        return len(group)

    @torch.inference_mode()
    def step(self) -> list[tuple[Request, Completion]]:
        """Sample a token for each row. Remove the rows that have finished, and return their completions."""
        self._sample(self._forward())
        rows = self._rows
        is_finished = np.isin(rows["token"], self._stop_ids) | (rows["length"] == rows["limit"])
        finished = []
        for index in np.flatnonzero(is_finished).tolist():
            finished.append((rows["request"][index], self._completion(index)))
            self._keep(index)
        if finished:
            self._rows = rows[~is_finished]
            self._sampled = self._sampled[~is_finished]
        return finished

    def end_rows(self, should_end: Callable[[Request, Sequence[int]], bool]) -> None:
        """Show each row's tokens so far to `should_end`. A row for which it holds ends at its next token."""
        rows = self._rows
        for index in np.flatnonzero(rows["length"]).tolist():
            length = rows["length"][index]
            if should_end(rows["request"][index], self._sampled["token"][index, :length].tolist()):
                rows["limit"][index] = length + 1

    def _forward(self) -> torch.Tensor:
        """Move each row to its new branch, and return the decoder's logits [branches, vocabulary]."""
        rows = self._rows
        started = np.count_nonzero(rows["length"])
        # Each distinct (branch, token) pair becomes a new branch. A pair is packed into one int64.
        pairs = rows["branch"][:started] << 32 | rows["token"][:started]
        distinct_pairs, branches = np.unique(pairs, return_inverse=True)
        rows["branch"] = np.concatenate([branches, rows["branch"][started:] + len(distinct_pairs)])
        parents = distinct_pairs >> 32
        tokens = distinct_pairs & 0xFFFFFFFF
        logits = self._decoder.step(parents, tokens, self._new_prompts, self.capacity)
        self._new_prompts = []
        self._kept_tokens = 0
        return logits

    def _sample(self, logits: torch.Tensor) -> None:
        """Sample each row's next token from its branch's logits, and record it with its logit."""
        rows = self._rows
        # Stacked, so that they reach the device in one copy.
        stacked = torch.tensor(np.column_stack([rows["key"], rows["length"], rows["branch"]])).to(
            logits.device
        )
        keys = stacked[:, :2]
        positions = stacked[:, 2]
        branches = stacked[:, 3]
        if self._temperature == GREEDY:
            tokens = logits.argmax(-1)[branches]
        else:
            tokens = draw(logits, keys, positions, self._temperature, branches)
        # One copy brings both back, with each float32 logit viewed as an int32.
        results = torch.stack([tokens.int(), logits[branches, tokens].view(torch.int32)]).cpu().numpy()
        rows["token"] = results[0]
        token_logits = results[1].view(np.float32)
        if not np.isfinite(token_logits).all():
            raise NonFiniteLogits(
                "The model gave logits that are not finite: the run has diverged, or the device is faulty."
            )
        cells = np.arange(len(rows)), rows["length"]
        self._sampled["token"][cells] = rows["token"]
        self._sampled["logit"][cells] = token_logits
        rows["length"] += 1

    def _must_wait(self, group: Sequence[Request], rows_that_fit: int, most_rows: int) -> bool:
        """Return whether a group should stay out of this non-empty batch for now."""
        job = group[0].job
        if (job.temperature, job.stop_ids) != (self._temperature, self._stop_ids):
            return True
        # A group waits for room rather than trickle in, since its rows share most when they start together.
        return rows_that_fit < min(len(group), max(most_rows // 4, 1))

    def _prefill_with(self, prompt: Prompt, kept_tokens: int, capacity: CacheCapacity) -> int:
        """Return the most tokens that the next step would prefill, if it had this prompt too."""
        tokens = sum(map(len, [*self._new_prompts, prompt]))
        kept_tokens += self._kept_tokens
        kept = self._decoder.kept
        # Kept rows are evicted if the batch needs their room.
        if kept and kept.fits(capacity.tokens(self._decoder.shares_prompts) + kept_tokens):
            return tokens - kept_tokens
        return tokens

    def _keep(self, index: int) -> None:
        """Keep a finished row for its episode's next turn. The model has not read its last token."""
        row = self._rows[index]
        request: Request = row["request"]
        if self._decoder.kept and request.job.may_continue:
            sampled = self._sampled["token"][index, : row["length"] - 1]
            tokens = np.concatenate([unpack_ids(request.row.prompt), sampled])
            self._decoder.kept.add(tokens, partial(self._decoder.copy_branch, int(row["branch"])))

    def _completion(self, index: int) -> Completion:
        sampled = self._sampled[index, : self._rows["length"][index]]
        proof = prove(torch.from_numpy(sampled["logit"].copy()))
        return Completion(tokens=pack_ids(sampled["token"].tolist()), proof=proof)
