"""Giving vLLM the run's rotary frequencies.

vLLM computes its own on its device, where they may differ in the last bit. RoPE multiplies that error by the
position, which is enough to make the proof of a long completion inconclusive.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ...policy.adapter import language_model_prefix
from ...policy.model import Policy
from .language_model import layer_index

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rotation:
    """What a transformers rotary module holds for one type of layer."""

    frequencies: tuple[float, ...]
    scaling: float
    """The factor on both cosines and sines, as in YaRN."""

    def table(self, length: int) -> Tensor:
        """Compute cosines and then sines [positions, 2 × frequencies] on the CPU, as transformers does."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device="cpu")
        angles = torch.arange(length, dtype=torch.float32, device="cpu")[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * self.scaling


@dataclass(frozen=True)
class RotaryTables:
    """A policy's rotations. They are small enough to send to every rank, which computes the tables."""

    rotations: dict[str, Rotation]
    """By the name of the buffer: `inv_freq`, or for example `full_attention_inv_freq` for a type of layer."""
    layer_types: tuple[str, ...]
    length: int
    """How many positions a row may have."""

    @classmethod
    def of(cls, policy: Policy) -> Self:
        """Read a policy's rotations. A name that has other values in other modules is left out."""
        found: dict[str, set[Rotation]] = defaultdict(set)
        language_model = policy.model.get_submodule(language_model_prefix(policy.model).removesuffix("."))
        for module in language_model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name.endswith("inv_freq") and buffer.ndim == 1:
                    scaling = getattr(module, name.replace("inv_freq", "attention_scaling"), 1.0)
                    found[name].add(Rotation(tuple(buffer.tolist()), float(scaling)))
        rotations = {name: values.pop() for name, values in found.items() if len(values) == 1}
        layer_types = tuple(getattr(policy.config, "layer_types", None) or ())
        return cls(rotations, layer_types, policy.max_sequence_length)

    @torch.inference_mode()
    def write_to(self, model: nn.Module) -> None:
        """Overwrite the rotary buffers of a vLLM model. That is done in place, so CUDA graphs see it."""
        for path, buffer in model.named_buffers():
            name = path.rpartition(".")[2]
            if name.startswith("cos_sin_cache"):
                self._write_table(path, buffer)
            elif name in self.rotations:  # vLLM's transformers backend keeps transformers' own module.
                buffer.copy_(torch.tensor(self.rotations[name].frequencies, dtype=torch.float32))

    def _write_table(self, path: str, table: Tensor) -> None:
        """Overwrite a table. Layers of one type share theirs, and `path` leads through the first of them."""
        layer_type = dict(enumerate(self.layer_types)).get(layer_index(path) or 0)
        rotation = self.rotations.get(f"{layer_type}_inv_freq") or self.rotations.get("inv_freq")
        if rotation is None or table.shape[1:] != (2 * len(rotation.frequencies),):
            log.warning("vLLM keeps its own %s, since the policy has no frequencies that fit it", path)
            return
        rows = table[: self.length]
        rows.copy_(rotation.table(len(rows)))
