"""The part of a policy that vLLM is given: its language model, without any vision or audio tower."""

import copy
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ...policy.adapter import language_model_filter, language_model_prefix
from ...policy.compact import stored
from ...policy.model import Policy
from ...policy.shape import ModelShape

_LAYER_INDEX = re.compile(r"\.(\d+)\.")
_ROPE_TYPES_OF_ANY_LENGTH = ("default", "linear", "llama3")
"""The kinds of RoPE whose values do not depend on `max_position_embeddings`."""


class LanguageModel:
    """A policy's language model, with the config and the names that it would have as a model of its own."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._prefix = language_model_prefix(policy.model)
        self._includes = language_model_filter(policy.model)
        self._architecture = _text_only_architecture(policy) if self._prefix else policy.model

    def config(self) -> dict[str, Any]:
        """Return the contents of its config.json."""
        settings = declared_settings(self._architecture.config)
        settings["architectures"] = [type(self._architecture).__name__]
        rope = settings.get("rope_parameters") or {}
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)] or [rope]
        if all(parameters.get("rope_type") in _ROPE_TYPES_OF_ANY_LENGTH for parameters in by_layer_type):
            # vLLM has a row of its rotary tables for every position, which for Gemma 3 comes to 1 GiB.
            settings["max_position_embeddings"] = self._policy.max_sequence_length
        return settings

    def shape(self, lora_rank: int) -> ModelShape:
        """Return its shape in vLLM, which keeps room for an adapter of `lora_rank` on every matrix."""
        shapes = [weight.shape for _, weight in self._stored_weights() if weight.ndim > 1]
        values_per_rank = sum(shape[:-2].numel() * sum(shape[-2:]) for shape in shapes)
        return replace(ModelShape.of(self._architecture), adapter=lora_rank * values_per_rank)

    def name_of(self, name: str) -> str | None:
        """Translate the name of one of the policy's tensors or layers. Return None for one of a tower."""
        if not self._prefix:
            return name
        if not self._includes(name):
            return None
        return name.replace(self._prefix, f"{self._architecture.base_model_prefix}.", 1)

    def checkpoint(self) -> Iterator[tuple[str, Tensor]]:
        """Yield its weights without an adapter's, with the names and shapes that a model's files have.

        They are the policy's own memory, in whichever dtype it stores them. transformers copies those that it
        reshapes, such as a mixture's experts, so it is given one layer at a time.
        """
        for _, weights in itertools.groupby(self._stored_weights(), lambda named: layer_index(named[0])):
            yield from revert_weight_conversion(self._architecture, dict(weights)).items()

    def _stored_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in (self._policy.base or self._policy.tensors).items():
            if own_name := self.name_of(name):
                yield own_name, stored(tensor)


def layer_index(name: str) -> int | None:
    """Return the index of the decoder layer that a tensor or module is in, or None if it is in none."""
    match = _LAYER_INDEX.search(name)
    return int(match[1]) if match else None


def declared_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Return a config as a dictionary, with only the settings that its class declares.

    Through any others, an untrusted config could make vLLM quantize the model or load more models.
    """
    values = config.to_dict()
    declared_keys = {*type(config)().to_dict(), "head_dim"}
    settings = {}
    for key, value in values.items():
        if key in declared_keys:
            attribute = vars(config).get(key)
            settings[key] = declared_settings(attribute) if isinstance(attribute, PreTrainedConfig) else value
    return settings


def _text_only_architecture(policy: Policy) -> PreTrainedModel:
    """Build a multimodal policy's language model as a model of its own, on the meta device."""
    config = copy.deepcopy(policy.config)
    lm_head: Any = policy.model.get_output_embeddings()
    config.tie_word_embeddings = lm_head.weight is policy.model.get_input_embeddings().weight
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
