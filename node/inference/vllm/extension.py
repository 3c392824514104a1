"""The method that we add to vLLM's worker on each GPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .rotary import RotaryTables


class PolicyLoader:
    """A base class that vLLM mixes into its worker. `launch` names it in a string."""

    def load_policy(self: Any, checkpoint: Iterable[tuple[str, Tensor]], rotary: RotaryTables) -> None:
        """Replace the weights, and then the rotary tables, so that no reload can undo those."""
        # The memory budget has room for a step's buffers or a reload's, but not for both.
        torch.cuda.empty_cache()
        self.reload_weights(weights_iterator=checkpoint)
        rotary.write_to(self.get_model())
        torch.cuda.empty_cache()
