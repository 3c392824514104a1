"""Reading the saved peft adapter that `lora.init` names, which becomes a run's version 0."""

import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ..config.paths import locate
from ..errors import NodeError, TransientError, describe_error
from ..recipe import MAX_TARGETS, Lora
from . import adapter

_UNSUPPORTED_SETTINGS = (
    *("rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "trainable_token_indices"),
    *("layer_replication", "lora_bias", "alora_invocation_tokens"),
)
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""Values of peft's `init_lora_weights` that also rewrite the base model's weights."""
_PEFT_DEFAULT_RANK = 8
_PEFT_DEFAULT_ALPHA = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedAdapter:
    """A plain LoRA adapter's settings and weights."""

    name: str
    rank: int
    alpha: float
    weights: dict[str, Tensor]
    """The A and B matrices, named as `adapter.lora_weights` names them."""

    @classmethod
    def read(cls, name: str, relative_to: Path) -> Self:
        """Read an adapter from the folder `name`, or from the hub if there is no such folder."""
        folder = locate(name, relative_to)
        source = str(folder) if folder.is_dir() else name
        try:
            config = json.loads(Path(str(cached_file(source, "adapter_config.json"))).read_bytes())
            tensors = load_file(str(cached_file(source, "adapter_model.safetensors")))
            unsupported = _unsupported_feature(config, tensors)
            rank = int(config.get("r", _PEFT_DEFAULT_RANK))
            alpha = float(config.get("lora_alpha", _PEFT_DEFAULT_ALPHA))
        except Exception as error:  # The hub's client and safetensors raise many kinds.
            is_hub_error = isinstance(error, OSError) and not folder.is_dir()
            error_type = TransientError if is_hub_error else NodeError
            raise error_type(
                f'lora.init: "{name}" cannot be loaded ({describe_error(error)}). Name a folder or a hub id '
                "with "
                "adapter_config.json and adapter_model.safetensors, as `rollswarm export --adapter` writes."
            ) from None
        if unsupported:
            raise NodeError(
                f'lora.init: "{name}" is not plain LoRA: it has {unsupported}. '
                "Merge it into its base in float32, and name the result as model.name."
            )
        if config.get("use_rslora"):  # rsLoRA scales by alpha / √rank, and plain LoRA by alpha / rank.
            alpha *= math.sqrt(rank)
        weights = {key.removeprefix("base_model.model."): tensor for key, tensor in tensors.items()}
        return cls(name, rank, alpha, weights)

    def resolve_settings(self, requested: Lora, model: PreTrainedModel) -> Lora:
        """Return the run file's LoRA settings, with those that it leaves unset taken from this adapter.

        Raises NodeError if the run file sets another rank or alpha.
        """
        for setting, saved in (("rank", self.rank), ("alpha", self.alpha)):
            value = getattr(requested, setting)
            if setting in requested.model_fields_set and value != saved:
                raise NodeError(
                    f'lora.{setting} is {value:g}, and that of "{self.name}" is {saved:g}. '
                    "Remove the setting: lora.init gives it."
                )
        try:
            return Lora(rank=self.rank, alpha=self.alpha, targets=requested.targets or self._targets(model))
        except ValidationError as error:
            problem = error.errors()[0]
            raise NodeError(
                f'lora.init: the {problem["loc"][0]} of "{self.name}": {problem["msg"]}.'
            ) from None

    @torch.no_grad()
    def copy_to(self, model: PreTrainedModel) -> None:
        """Copy the weights into a model's adapter. Layers that this one lacks keep their initial weights."""
        destination = adapter.lora_weights(model)
        weights = self._without_towers(model)
        if any(self.weights[key].any() for key in self.weights.keys() - weights if ".lora_B." in key):
            log.warning("lora.init: what %s learned outside the language model is left out", self.name)
        for key, values in weights.items():
            if key not in destination:
                raise NodeError(
                    f'lora.init: "{self.name}" adapts {_layer_of(key)}, and lora.targets leaves that out. '
                    "Remove lora.targets."
                )
            if destination[key].shape != values.shape:
                raise self._wrong_model_error(f"its {key} has the shape {list(values.shape)}")
            if not values.isfinite().all():
                raise NodeError(f'lora.init: "{self.name}" has values that are not finite.')
            destination[key].copy_(values)

    def _targets(self, model: PreTrainedModel) -> tuple[str, ...]:
        """Return the `lora.targets` that select this adapter's layers.

        They are short names such as "q_proj". If those would match other layers too, they are full names,
        unless there are more of those than `lora.targets` may hold.
        """
        layers = sorted({_layer_of(key) for key in self._without_towers(model)})
        if not layers:
            raise NodeError(f'lora.init: "{self.name}" adapts no layer of the language model. Remove it.')
        is_in_language_model = adapter.language_model_filter(model)
        modules = [name for name, _ in model.named_modules() if is_in_language_model(name)]
        if unknown := sorted(set(layers).difference(modules)):
            raise self._wrong_model_error(f"it adapts {unknown[0]}")
        short_names = {layer.rpartition(".")[2] for layer in layers}
        matched = [name for name in modules if name.rpartition(".")[2] in short_names]
        if len(matched) > len(layers) and len(layers) <= MAX_TARGETS:
            return tuple(layers)
        return tuple(sorted(short_names))

    def _without_towers(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """Return the weights but those for the model's vision or audio tower, which a run does not adapt."""
        is_in_language_model = adapter.language_model_filter(model)
        towers = {name for name, _ in model.named_modules() if not is_in_language_model(name)}
        return {key: values for key, values in self.weights.items() if _layer_of(key) not in towers}

    def _wrong_model_error(self, reason: str) -> NodeError:
        return NodeError(
            f'lora.init: "{self.name}" does not fit model.name: {reason}. Name its base model there.'
        )


def _layer_of(weight_name: str) -> str:
    return weight_name.rpartition(".lora_")[0]


def _unsupported_feature(config: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """Describe what would make the adapter compute differently here than in peft, or return ""."""
    if config.get("peft_type") != "LORA":
        return f"the peft_type {config.get('peft_type')}"
    for key, value in config.items():
        if value and (key in _UNSUPPORTED_SETTINGS or (key.startswith("use_") and key != "use_rslora")):
            return key
    init_method = str(config.get("init_lora_weights"))
    if init_method.startswith(_BASE_CHANGING_INITS):
        return f"init_lora_weights = {init_method}"
    expected = {f"{_layer_of(key)}.lora_{side}.weight" for key in tensors for side in "AB"}
    if unexpected := sorted(tensors.keys() - expected):
        return f"the tensor {unexpected[0]}"
    if missing := sorted(expected - tensors.keys()):
        return f"no {missing[0]}"
    return "" if tensors else "no tensors"
