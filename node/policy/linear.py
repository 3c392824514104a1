"""float32 linear layers through oneDNN, on CPUs with AVX-512.

torch's default, MKL, leaves AVX-512 unused on AMD's cores, and is half as fast there. With AVX2 alone it is
a fifth faster than oneDNN. The choice is a rule and not a timing, so that a replay gives the same bits.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_WEIGHTS = 1 << 16
"""In a smaller layer, oneDNN's set-up for each new shape costs more than it saves."""


def quicken(model: nn.Module) -> None:
    for module in model.modules() if _is_onednn_quicker() else ():
        if type(module) is nn.Linear and module.weight.numel() >= _FEWEST_WEIGHTS:
            module.__class__ = QuickLinear


class QuickLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        is_plain = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (is_plain and input.is_cpu and input.numel()):
            return super().forward(input)
        product: Any = (_Product.apply if torch.is_grad_enabled() else _times)(input, weight)
        return product if self.bias is None else product + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _times(rows, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), [gradient] = ctx.saved_tensors, gradients
        of_rows = _times(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if rows is None:
            return of_rows, None
        flat = gradient.reshape(-1, gradient.shape[-1])
        return of_rows, _times(flat.T, rows.reshape(len(flat), -1).contiguous().T)


def _times(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows` by the transpose of `weight`."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


@cache
def _is_onednn_quicker() -> bool:
    """The operator is the one that torch's compiler calls, and torch does not promise to keep it."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        return _times(torch.ones(2, 3, device="cpu"), torch.ones(1, 3, device="cpu")).tolist() == [[3], [3]]
    except (AttributeError, RuntimeError):
        return False
