"""An engine's memory of finished rows, so that an episode's next turn prefills only what is new.

Stale keys and values would give wrong proofs, and get an honest worker banned. So no caller has to report a
change of weights: each batch takes a checksum of the weights themselves, and sees only rows with the same
one. Rows of a version that the policy comes back to are then found again.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..policy.compact import stored
from ..policy.memory import is_out_of_memory
from ..policy.model import Policy
from .prefix_cache import Prefix, PrefixCache, Tokens


class KeptRows:
    """One batch's access to its engine's `PrefixCache`. The two share the plan's cache budget.

    Until it is given a job that may continue, it only makes room for the batch.
    """

    def __init__(self, policy: Policy, cache: PrefixCache) -> None:
        self._policy = policy
        self._cache = cache
        self._checksum: bytes | None = None
        self._room = 0
        """What the batch leaves of the budget, in bytes."""

    def open(self) -> None:
        """Start to find and keep rows, under the weights that the policy has now."""
        if self._checksum is None:
            with self._if_memory_allows():
                self._checksum = weights_checksum(self._policy)

    def begin_turn(self, prompt: Sequence[int]) -> None:
        """Record that an episode's prompt has joined the batch."""
        if self._checksum is not None:
            self._cache.begin_turns(self._checksum, [np.array(prompt)])

    def find(self, prompt: Sequence[int] | Tokens) -> Prefix:
        """Return what is kept of a prompt. Its last token is left out, since its logits are needed."""
        if self._checksum is None:
            return Prefix()
        return self._cache.find(self._checksum, np.array(prompt[:-1]))

    def fits(self, tokens: int) -> bool:
        """Return whether the budget has room for so many tokens, the batch's and kept ones together."""
        return tokens * self._policy.cache_token_bytes <= self._policy.plan.cache_bytes

    def leave_room(self, batch_tokens: int) -> None:
        """Evict rows until the batch's own cache can hold so many tokens. Call it before that grows."""
        self._room = self._policy.plan.cache_bytes - batch_tokens * self._policy.cache_token_bytes
        self._cache.shrink_to(self._room)

    def add(self, tokens: Tokens, copy_from: Callable[[int], list[Tensor]]) -> None:
        """Keep a finished row if there is room. `copy_from` is as in `PrefixCache.add`."""
        if self._checksum is not None:
            with self._if_memory_allows():
                self._cache.add(self._checksum, tokens, copy_from, self._policy.cache_token_bytes, self._room)

    @contextmanager
    def _if_memory_allows(self) -> Iterator[None]:
        """Give up the block and the kept rows if memory runs out. The batch can go on without either."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._cache.back_off()


@torch.no_grad()
def weights_checksum(policy: Policy) -> bytes:
    """Return a hash of the dtype, and of the sum of the bits in each row of each weight.

    It reads the weights once where they are, which takes less time than a decode step. Two versions have the
    same checksum only if their differences cancel exactly within every row.
    """
    sums = []
    for tensor in (policy.base | policy.tensors).values():
        values = stored(tensor)
        bits = values.view(torch.int16 if values.itemsize == 2 else torch.int32)
        sums.append((bits.sum(-1, dtype=bits.dtype) if bits.ndim > 1 else bits).flatten())
    digest = hashlib.sha256(str(policy.model.dtype).encode())
    digest.update(torch.cat(sums).cpu().numpy().data)
    return digest.digest()
