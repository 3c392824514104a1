"""An engine that runs the policy's weights with MLX.

The policy stays a torch model on the CPU. It is what gets patched and hashed, and MLX reads its memory.
"""

import logging
import os
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ....verify import Tolerance
from ...errors import Float16Overflow, NodeError, describe_error
from ...policy.model import Policy
from ...records import Job
from ..decoders import Decoder
from ..engine import FinishedJob, ProgressCallback, TransformersEngine
from ..selfcheck import EngineFault, check_engine_weights

if TYPE_CHECKING:
    from .memory import SharedWeights

log = logging.getLogger(__name__)


class MlxEngine(TransformersEngine):
    """An engine with the transformers engine's batching and sampling, and MLX's forward passes.

    It generates with the weights and the dtype that the policy has when a batch begins. Any thread may build
    it, but only one may use it, since an MLX stream belongs to the thread that made it.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._weights: SharedWeights | None = None

    def refresh(self, tolerance: Tolerance) -> None:
        """Check MLX against the policy's new version, or raise EngineFault. The first call starts MLX.

        No row may be running.
        """
        check_engine_weights(self._policy, self, tolerance)

    def slow_paths(self) -> list[str]:
        return []

    def stream(self, waiting: deque[Job], progress: ProgressCallback) -> Iterator[FinishedJob]:
        try:
            yield from super().stream(waiting, progress)
        except (EngineFault, Float16Overflow):
            raise
        except NodeError as error:
            raise EngineFault(f"MLX fails to generate. {error}") from None

    def close(self) -> None:
        """Free all of MLX's memory but the policy's weights, which last as long as the policy."""
        super().close()
        if self._weights is None:
            return
        from .memory import release_freed_buffers

        self._weights = None
        release_freed_buffers()

    def _new_decoder(self, *, is_retry: bool = False) -> Decoder:
        try:
            weights = self._weights = self._weights or _start_mlx()
            from .decoder import MlxDecoder

            return MlxDecoder(self._policy, weights)
        except Exception as error:
            log.error("MLX cannot run this model", exc_info=error)
            raise EngineFault(f"MLX cannot run this model ({describe_error(error)}).") from None


def _start_mlx() -> "SharedWeights":
    """Import and configure MLX, and return an empty set of shared weights."""
    # From the M5 on, MLX would round the inputs of float32 products and attention to 10 bits.
    os.environ["MLX_ENABLE_TF32"] = "0"
    from .memory import SharedWeights, limit_freed_buffers

    limit_freed_buffers()
    return SharedWeights()
