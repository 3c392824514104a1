"""Log-probabilities from one teacher-forced pass over packed sequences.

The LM head runs on a chunk of positions at a time, so that memory does not grow with tokens × vocabulary.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..policy.memory_plan import KEPT_CHUNKS
from ..records import Rollout, unpack_ids
from .head import LMHead


@dataclass(frozen=True)
class TokenSequence:
    """The tokens of a whole sequence, and which of them the policy sampled."""

    tokens: tuple[int, ...]
    sampled: tuple[int, ...]
    """The indices of the tokens whose log-probabilities are wanted, ascending. Never 0."""

    @classmethod
    def of_turn(cls, prompt: Sequence[int], completion: Sequence[int]) -> Self:
        """Build the sequence of one prompt and its completion."""
        return cls((*prompt, *completion), tuple(range(len(prompt), len(prompt) + len(completion))))

    @classmethod
    def of_rollout(cls, rollout: Rollout) -> Self:
        """Build the sequence of a rollout, in which only the policy's own turns count as sampled."""
        tokens: list[int] = []
        sampled: list[int] = []
        for segment in rollout.segments:
            start = len(tokens)
            tokens += unpack_ids(segment.tokens)
            if segment.behaviour_logprobs is not None:
                sampled += range(start, len(tokens))
        return cls(tuple(tokens), tuple(sampled))

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that the model must read, which are those before the last sampled one."""
        return self.tokens[: self.sampled[-1]]


LogitsHook = Callable[[TokenSequence, int, Tensor, Tensor], None]
"""A hook that sees a pass's logits, so that proofs can be verified without a second pass.

It is called as `hook(sequence, start, logits, logprobs)` for consecutive spans of the sampled tokens.
`start` counts the sampled tokens before the span, `logits` is [span, vocabulary] and `logprobs` is [span].
"""


class PackOutput(NamedTuple):
    """The results of a pass: for each member of the pack, a tensor [its sampled tokens]."""

    logprobs: Sequence[Tensor]
    entropies: Sequence[Tensor] | None


class PackedPass(Protocol):
    """Sequences that go through the model together: one `Pack`, or a pack on each of several ranks.

    Call `compute_logprobs` once, before asking the packer for the next pass.
    """

    @property
    def members(self) -> list[TokenSequence]:
        """The sequences, in the order in which they were given."""
        ...

    def compute_logprobs(
        self, temperature: float, *, entropy: bool = False, logits_hook: LogitsHook | None = None
    ) -> PackOutput:
        """Compute the log-probability of each sampled token at `temperature`, and its entropy if asked."""
        ...


@dataclass(frozen=True)
class Pack:
    """Packed sequences that have been run up to the LM head."""

    members: list[TokenSequence]
    rows: list[list[int]]
    """For each member, the rows of `hidden_states` that predict its sampled tokens. They ascend."""
    hidden_states: Tensor
    """[rows, hidden], with one row for each distinct prefix that a sampled token follows."""
    lm_head: Callable[[Tensor], Tensor]
    chunk_size: int
    """How many rows have their logits computed at once."""

    @classmethod
    def run(
        cls,
        members: list[TokenSequence],
        nodes_by_member: Sequence[Sequence[int]],
        run_model: Callable[[list[int]], Tensor],
        lm_head: LMHead,
    ) -> Self:
        """Build a pack, given the nodes of its tree that predict each member's sampled tokens.

        `run_model(nodes)` returns the hidden states of those nodes.
        """
        kept_nodes = sorted(set().union(*nodes_by_member))
        row_of_node = {node: row for row, node in enumerate(kept_nodes)}
        rows = [[row_of_node[node] for node in nodes] for nodes in nodes_by_member]
        return cls(members, rows, run_model(kept_nodes), lm_head.logits, lm_head.chunk_size)

    def sequence_logits(self) -> Iterator[Tensor]:
        """Yield each member's logits [its sampled tokens, vocabulary], without chunking."""
        return (self.lm_head(self.hidden_states[rows]) for rows in self.rows)

    def compute_logprobs(
        self, temperature: float, *, entropy: bool = False, logits_hook: LogitsHook | None = None
    ) -> PackOutput:
        """Compute the log-probability of each sampled token at `temperature`, and its entropy if asked."""
        chunk_size = self.chunk_size
        parts_by_member: list[list[Tensor]] = [[] for _ in self.members]
        for chunk_index, chunk in enumerate(self.hidden_states.split(chunk_size)):
            start = chunk_index * chunk_size
            # For each member: which of its sampled tokens this chunk predicts, and from which of its rows.
            spans = [
                range(bisect_left(rows, start), bisect_left(rows, start + chunk_size)) for rows in self.rows
            ]
            chunk_rows = [
                [rows[index] - start for index in span] for rows, span in zip(self.rows, spans, strict=True)
            ]
            targets = [
                member.tokens[member.sampled[index]]
                for member, span in zip(self.members, spans, strict=True)
                for index in span
            ]
            run_chunk = partial(
                self._run_chunk, list(itertools.chain(*chunk_rows)), targets, temperature, entropy
            )
            if chunk.requires_grad and chunk_index >= KEPT_CHUNKS:
                logits, values = checkpoint(run_chunk, chunk, use_reentrant=False)
            else:
                logits, values = run_chunk(chunk)
            for index, part in enumerate(values.split([len(span) for span in spans], -1)):
                if span := spans[index]:
                    parts_by_member[index].append(part)
                    if logits_hook is not None:
                        logits_hook(
                            self.members[index], span.start, logits[chunk_rows[index]], part[0].detach()
                        )
        values_by_member = [torch.cat(parts, -1) for parts in parts_by_member]
        logprobs = [values[0] for values in values_by_member]
        entropies = [values[1] for values in values_by_member] if entropy else None
        return PackOutput(logprobs, entropies)

    def _run_chunk(
        self, rows: list[int], targets: list[int], temperature: float, entropy: bool, chunk: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a chunk's detached logits [chunk, vocabulary], and values [1 or 2, targets].

        The values are the targets' log-probabilities and, with `entropy`, the entropies at their positions.
        """
        logits = self.lm_head(chunk)
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        values = [logprobs[rows, targets]]
        if entropy:
            finite = logprobs.clamp(min=torch.finfo(logprobs.dtype).min)  # 0 × -inf would be NaN.
            values.append(-(finite.exp() * finite).sum(-1)[rows])
        return logits.detach(), torch.stack(values)
