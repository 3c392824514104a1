"""The sizes of a model that decide how much memory it takes. They follow from its config alone."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from transformers import PreTrainedModel

from ..recipe import MAX_SEQUENCE
from . import adapter

_EXPERTS_PER_TOKEN_SETTINGS = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
_MAX_SIZE = 1 << 24
_LAYER_TYPES_WITHOUT_CACHE = ("linear_attention", "conv", "mamba")


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, each as a number of values."""

    weights: int
    """Without an adapter's."""
    adapter: int
    largest_tensor: int
    vocabulary: int
    context: int
    """The longest sequence that a run may use."""
    layers: int
    cached_layers: int
    """How many of the layers keep keys and values."""
    hidden: int
    heads: int
    query_width: int
    """All the heads of one token's query, together."""
    key_width: int
    mlp_width: int
    """The inner width of one layer's MLP, or of all the experts that a token passes through."""
    experts_per_token: int
    """0 unless the model is a mixture of experts."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """Measure a model, which may be on the meta device."""
        config = model.config.get_text_config()
        adapter_size = sum(weight.numel() for weight in adapter.lora_weights(model).values())
        sizes = [parameter.numel() for parameter in model.parameters()]
        embedding: Any = model.get_input_embeddings()
        hidden = _first_size(config, "hidden_size") or embedding.weight.shape[-1]
        layers = _first_size(config, "num_hidden_layers") or 1
        layer_types = getattr(config, "layer_types", None) or ()
        heads = _first_size(config, "num_attention_heads") or 1
        head_width = _first_size(config, "head_dim") or max(hidden // heads, 1)
        experts_per_token = _first_size(config, *_EXPERTS_PER_TOKEN_SETTINGS)
        mlp_width = _first_size(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
        if experts_per_token:
            mlp_width = experts_per_token * (_first_size(config, "moe_intermediate_size") or mlp_width)
        return cls(
            weights=sum(sizes) - adapter_size,
            adapter=adapter_size,
            largest_tensor=max(sizes),
            vocabulary=config.vocab_size,
            context=_context_length(config),
            layers=layers,
            cached_layers=max(layers - sum(kind in _LAYER_TYPES_WITHOUT_CACHE for kind in layer_types), 1),
            hidden=hidden,
            heads=heads,
            query_width=heads * head_width,
            key_width=(_first_size(config, "num_key_value_heads") or heads) * head_width,
            mlp_width=mlp_width,
            experts_per_token=experts_per_token,
        )

    def scaled(self, factor: float) -> Self:
        """Return the shape of a model with the same layers, each `factor` times as wide."""
        widths = ("adapter", "largest_tensor", "hidden", "query_width", "key_width", "mlp_width")
        sizes = {name: math.ceil(factor * getattr(self, name)) for name in widths}
        in_layers = self.weights - self.largest_tensor
        return replace(self, weights=int(factor**2 * in_layers) + sizes["largest_tensor"], **sizes)

    @property
    def trained(self) -> int:
        """How many values have a gradient."""
        return self.adapter or self.weights

    @property
    def cache_per_token(self) -> int:
        """The keys and values of one token, over all layers."""
        return 2 * self.cached_layers * self.key_width

    def layer_activation_bytes(self, tokens: int) -> int:
        """Return what one layer keeps of so many tokens for the backward pass, in float32."""
        routed = 3 * self.experts_per_token * self.hidden
        values = 6 * self.hidden + 4 * (self.query_width + self.key_width + self.mlp_width) + routed
        return 4 * tokens * values

    def activation_bytes(self, tokens: int, *, recompute: bool) -> int:
        """Return what all layers keep. With gradient checkpointing, that is little more than their inputs."""
        if recompute:
            return 4 * tokens * (self.layers + 3) * self.hidden
        return self.layers * self.layer_activation_bytes(tokens)


def _first_size(config: Any, *names: str) -> int:
    """Return the first of these settings that is a plausible size, or else 0.

    The config may be untrusted, and a setting that its architecture ignores may hold anything.
    """
    for name in names:
        differs_by_layer = name in (getattr(config, "per_layer_attributes", None) or ())
        values = [
            getattr(part, name, None) for part in (config.per_layer_config if differs_by_layer else [config])
        ]
        if sizes := [value for value in values if isinstance(value, int) and 0 < value <= _MAX_SIZE]:
            return max(sizes)
    return 0


def _context_length(config: Any) -> int:
    limits = [MAX_SEQUENCE, _first_size(config, "max_position_embeddings")]
    rope: Any = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the position encoding depends on the batch, so no proof could be verified.
        limits.append(rope.get("original_max_position_embeddings"))
    return min(limit for limit in limits if limit and limit > 0)
