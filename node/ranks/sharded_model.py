"""One rank's shards of a model: some rows of each tensor. FSDP2 gathers a layer only while it runs."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import NodeError
from ..inference.packing import Packer
from ..policy.compute import deterministic_backward
from ..policy.loading import build_without_memory
from ..policy.model import Policy
from ..policy.patch import ShardPatcher
from ..run.manifest import ModelInfo
from .group import RankGroup
from .lockstep import Lockstep, VotedAllGather, VotedReduceScatter


class _Root(nn.Module):
    """A root module whose `forward` calls any function.

    FSDP2 gathers what no layer owns, such as the head, only for the `forward` of its root module. A packed
    pass calls the head apart from the model, so the whole of such a pass has to be that `forward`.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        """Call `work` while the root's parameters are gathered."""
        return work()


class ShardedModel:
    """One rank's shards of a model, which start as zeros.

    All ranks must build it together, and call `run` and `backward` together.
    """

    def __init__(self, facts: ModelInfo, group: RankGroup, dtype: torch.dtype = torch.float32) -> None:
        self.lockstep = Lockstep(group.work)
        with self.lockstep.together():
            model = build_without_memory(facts)
            Policy(model).cast(dtype)
            self._root: Any = _Root(model)
            self._units = [*_layers(model, facts.name), self._root]
            self._shard(group)
        self.policy = policy = Policy(model)
        self.packer = Packer(policy)
        self._gathered = self._warm_up()

        self.has_adapter = policy.has_adapter
        self.precision = policy.precision
        self.tensors = {name: _local_shard(tensor) for name, tensor in policy.tensors.items()}
        """Flat views of our shards of the trained tensors."""
        self.all_tensors = self.tensors | {name: _local_shard(tensor) for name, tensor in policy.base.items()}
        """Those, and our shards of the base model under an adapter."""
        whole_tensors = policy.base | policy.tensors
        self.starts = {name: _shard_start(tensor, group) for name, tensor in whole_tensors.items()}
        """Where each shard begins in its flattened tensor."""
        starts = [self.starts[name] for name in self.tensors]
        whole_sizes = [tensor.numel() for tensor in policy.tensors.values()]
        self.patcher = ShardPatcher(list(self.tensors.values()), self.precision, starts, whole_sizes)

    def run(self, work: Callable[[], Any]) -> Any:
        """Call `work`, which may run the model. If its result has a graph, `backward` may follow."""
        self.reset()
        with self.lockstep.together():
            result = self._root(work)
        if not torch.is_grad_enabled():
            self.reset()
        return result

    @torch.no_grad()
    def run_dummy_pass(self) -> None:
        """Run a pass of one token, so that the ranks that have real work can gather our shards."""
        self.run(self._one_token)

    @torch.enable_grad()
    def backward(self, output: Tensor, gradient: Tensor) -> None:
        """Run the backward pass of `output`. Each rank accumulates its shard of the ranks' total."""
        with self.lockstep.together():
            deterministic_backward((output * gradient.to(output.device)).sum())

    def gradient(self) -> dict[str, Tensor]:
        """Return our flat shards of the accumulated gradient, by tensor name."""
        return {name: _local_shard(tensor) for name, tensor in self.packer.gradient().items()}

    def reset(self) -> None:
        """Free the gathered parameters, and whatever an aborted pass has left."""
        self._root.reset_iter_state()
        for parameter in self._gathered:  # FSDP2 forgets these, and would add them to the next gradient.
            parameter.grad = None

    def _shard(self, group: RankGroup) -> None:
        mesh = init_device_mesh(group.device.type, (group.launch.size,))
        for unit in self._units:
            sharded: Any = fully_shard(unit, mesh=mesh)
            sharded.set_custom_all_gather(VotedAllGather(self.lockstep))
            sharded.set_custom_reduce_scatter(VotedReduceScatter(self.lockstep))
            # A sum, and not FSDP2's mean. gloo has no reduction that takes a factor.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            # Otherwise an expert that only one rank's tokens chose would make collectives differ in size.
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        buffers = [(module, dict(module.named_buffers(recurse=False))) for module in self._root.modules()]
        self._root.to_empty(device=group.device)
        for module, own_buffers in buffers:  # Such as rotary frequencies, which no version holds.
            for name, buffer in own_buffers.items():
                setattr(module, name, buffer.to(group.device))
        for parameter in self._root.parameters():
            _local_shard(parameter).zero_()

    @torch.no_grad()
    def _warm_up(self) -> list[nn.Parameter]:
        """Run a first pass, and return the parameters that FSDP2 gathers into.

        FSDP2 makes those in the first pass, which must therefore not be in inference mode.
        """
        gathered: dict[nn.Parameter, None] = {}

        def record_gathered(unit: nn.Module, _inputs: object) -> None:
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    gathered[parameter] = None

        with ExitStack() as hooks, self.lockstep.together():
            for unit in self._units:
                hooks.enter_context(unit.register_forward_pre_hook(record_gathered))
            self._root(self._one_token)
        self._root.reset_iter_state()
        return list(gathered)

    def _one_token(self) -> Tensor:
        first = torch.zeros(1, dtype=torch.int64, device=self.policy.device)
        return self.policy.logits(first, input_ids=first[None], use_cache=False)


def _layers(model: nn.Module, name: str) -> Sequence[nn.Module]:
    """List the layers that are gathered one at a time, inner ones first, as FSDP2 wants them."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise NodeError(
            f"transformers does not mark the layers of {name}, so every rank would gather the whole model. "
            "Train it without torchrun."
        )
    return layers[::-1]


def _local_shard(tensor: Tensor) -> Tensor:
    """Return a flat view of this rank's rows. A buffer is not sharded, so every rank holds all of it."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().view(-1)


def _shard_start(tensor: Tensor, group: RankGroup) -> int:
    """Return the index at which this rank's shard begins in the flattened tensor.

    FSDP2 cuts as `torch.chunk` does, so the last ranks may have fewer rows, or none.
    """
    if not isinstance(tensor, DTensor):
        return 0
    rows_per_rank = math.ceil(len(tensor) / group.launch.size)
    first_row = min(rows_per_rank * group.launch.rank, len(tensor))
    return first_row * tensor.shape[1:].numel()
