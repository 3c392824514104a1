"""float32 linear layers through oneDNN, on CPUs with AVX-512.

torch's default, MKL, leaves AVX-512 unused on AMD's cores, and is half as fast there. With AVX2 alone it is
a fifth faster than oneDNN. We choose by the CPU's features and not by timing both, so that replaying a step
on the same machine gives the same bits.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 1 << 16
"""In a layer with fewer weights, oneDNN's set-up for each new shape costs more than it saves."""


def use_onednn_linear(model: nn.Module) -> None:
    """Switch a model's large `nn.Linear` layers to oneDNN in place, if that is faster on this CPU."""
    if not _is_onednn_faster():
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _MIN_WEIGHTS:
            module.__class__ = OneDnnLinear


def float32_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` by the faster kernel, without recording a gradient."""
    if inputs.is_cpu and inputs.numel() and weight.numel() >= _MIN_WEIGHTS and _is_onednn_faster():
        return _onednn_matmul(inputs, weight)
    return inputs @ weight.T


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that uses oneDNN for float32 on the CPU, and torch's default kernel otherwise."""

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features]."""
        weight = self.weight
        is_float32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_plain = type(weight) is nn.Parameter  # A compact weight has its own product.
        if not (is_float32 and is_plain and input.is_cpu and input.numel()):
            return super().forward(input)
        matmul = _OneDnnMatmul.apply if torch.is_grad_enabled() else _onednn_matmul
        output: Any = matmul(input, weight)
        return output if self.bias is None else output + self.bias


class _OneDnnMatmul(torch.autograd.Function):
    """`_onednn_matmul` with a backward pass, which goes through oneDNN too."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        """Return `inputs @ weight.T`. The inputs are saved only if the weight needs a gradient."""
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _onednn_matmul(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the inputs and of the weight, or None for one that is not needed."""
        inputs, weight = ctx.saved_tensors
        [grad_output] = grad_outputs
        grad_inputs = _onednn_matmul(grad_output, weight.T) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return grad_inputs, None
        flat_grad = grad_output.reshape(-1, grad_output.shape[-1])  # [tokens, out_features]
        flat_inputs = inputs.reshape(len(flat_grad), -1).contiguous()  # [tokens, in_features]
        return grad_inputs, _onednn_matmul(flat_grad.T, flat_inputs.T)


def _onednn_matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")


@cache
def _is_onednn_faster() -> bool:
    """Return whether this CPU has AVX-512, and torch's oneDNN operator works.

    The operator is private to torch's compiler and may disappear, so we try it on a tiny input.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        output = _onednn_matmul(torch.ones(2, 3, device="cpu"), torch.ones(1, 3, device="cpu"))
        return output.tolist() == [[3], [3]]
    except (AttributeError, RuntimeError):
        return False
