"""The forward pass of the dense families in MLX: Llama, Qwen 2 and 3, SmolLM3 and Gemma 3.

They differ in a few optional parts, which are read from the policy's transformers modules. Matrix products
and attention run in the policy's dtype. The residual stream, norms, RoPE and an adapter are always float32.

Nothing here uses `mx.compile`, whose cache can crash the process when a thread other than the main one ends.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import torch

from ...policy.model import Policy
from ..attention import Indices
from .cache import CachedAttention
from .memory import MLX_DTYPES, SharedWeights, float32_copy

_GEMMA_TYPES = ("gemma3", "gemma3_text")
MODEL_TYPES = ("llama", "qwen2", "qwen3", "smollm3", *_GEMMA_TYPES)
_UNSUPPORTED_SETTINGS = ("use_bidirectional_attention", "final_logit_softcapping")

CONVERTED_VALUES = 1 << 25
"""How many of a matrix's values are in float32 at once. MLX converts a matrix before it multiplies by it."""

Rotation = tuple[mx.array, mx.array]
"""RoPE's cosines and sines, each [sequences, 1, tokens, head_dim]."""


def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def _tanh_gelu(x: mx.array) -> mx.array:
    return 0.5 * x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {"silu": _silu, "gelu_pytorch_tanh": _tanh_gelu}


class MlxModel:
    """A policy's text model in MLX. It must be dropped when the policy's weights or dtype change.

    It is cheap to build, since it shares the policy's matrices and copies only its vectors.
    """

    def __init__(self, policy: Policy, weights: SharedWeights) -> None:
        """Raises NotImplementedError for a model that is not of a supported family."""
        _require_supported(policy)
        text_model: Any = policy.model.get_decoder()
        parts = _PartBuilder(policy, weights)
        self.dtype = parts.dtype
        self.layers = [_Layer(module, index, parts) for index, module in enumerate(text_model.layers)]
        self.head_dim: int = self.layers[0].head_dim
        self._embeddings = weights.share(text_model.embed_tokens.weight)
        self._embedding_scale = float(getattr(text_model.embed_tokens, "embed_scale", 1))
        self._rotary_embedding = text_model.rotary_emb
        self._final_norm = parts.norm(text_model.norm)
        self._lm_head = parts.linear(policy.model.get_output_embeddings())

    def hidden_states(self, ids: Indices, attention: CachedAttention) -> mx.array:
        """Run `ids` [sequences, tokens], and return each one's last hidden state: [sequences, hidden]."""
        rope_names = {layer.rope_name for layer in self.layers}
        rotations = {name: self._rotation(attention.positions, name) for name in rope_names}
        hidden = self._embeddings[mx.array(ids)].astype(mx.float32) * self._embedding_scale
        for layer in self.layers:
            hidden = layer(hidden, rotations[layer.rope_name], attention)
            if self.dtype == mx.float32:
                mx.eval(hidden)  # Or else the converted matrices of many layers could exist at once.
            else:
                mx.async_eval(hidden)
        last = mx.contiguous(hidden[:, -1])
        mx.eval(last)
        # Until the GPU has let go of the cache, the next pass could not write to it in place.
        mx.synchronize()
        return last

    def logits(self, hidden_states: mx.array) -> mx.array:
        """Map [sequences, hidden] to float32 logits [sequences, vocabulary]."""
        return mx.contiguous(self._lm_head(self._final_norm(hidden_states)).astype(mx.float32))

    def _rotation(self, positions: Indices, rope_name: str | None) -> Rotation:
        """Compute RoPE's angles with the policy's own module, and so with the manifest's frequencies.

        `mx.fast.rope` rounds the frequencies anew and takes approximate sines, which errs at long positions.
        """
        like = torch.empty(0, dtype=torch.float32)
        names = [rope_name] if rope_name else []
        cosines, sines = self._rotary_embedding(like, torch.tensor(positions), *names)
        return float32_copy(cosines[:, None]), float32_copy(sines[:, None])


class _Linear:
    """A linear layer, with or without a bias and a LoRA adapter."""

    def __init__(self, module: Any, weights: SharedWeights, dtype: mx.Dtype) -> None:
        base = getattr(module, "base_layer", module)
        self._dtype = dtype
        self._matrix = weights.share(base.weight)
        self._bias = None if base.bias is None else float32_copy(base.bias)
        self._adapter = None
        if base is not module:
            down = weights.share(module.lora_A["default"].weight)
            up = weights.share(module.lora_B["default"].weight)
            self._adapter = down, up, module.scaling["default"]

    def __call__(self, inputs: mx.array) -> mx.array:
        output = self._product(inputs.astype(self._dtype))
        if self._bias is not None:
            output = output + self._bias
        if self._adapter is not None:
            down, up, scale = self._adapter
            output = output + (inputs.astype(mx.float32) @ down.T @ up.T) * scale
        return output

    def _product(self, inputs: mx.array) -> mx.array:
        """Return `inputs @ matrix.T`. A large matrix is converted to float32 a few rows at a time."""
        matrix = self._matrix
        if matrix.dtype == inputs.dtype or matrix.size <= CONVERTED_VALUES:
            return inputs @ matrix.astype(inputs.dtype).T
        rows_at_once = max(CONVERTED_VALUES // matrix.shape[1], 1)
        pieces = []
        for start in range(0, len(matrix), rows_at_once):
            pieces.append(inputs @ matrix[start : start + rows_at_once].astype(inputs.dtype).T)
            mx.eval(pieces[-1])
        return mx.concatenate(pieces, axis=-1)


class _PartBuilder:
    """A builder of the MLX counterparts of one policy's transformers modules."""

    def __init__(self, policy: Policy, weights: SharedWeights) -> None:
        self.config: Any = policy.config
        self.is_gemma = self.config.model_type in _GEMMA_TYPES
        self.dtype = MLX_DTYPES[policy.model.dtype]
        self._weights = weights

    def linear(self, module: Any) -> _Linear:
        """Build a linear layer."""
        return _Linear(module, self._weights, self.dtype)

    def norm(self, module: Any) -> Callable[[mx.array], mx.array]:
        """Build an RMS norm whose output is float32, or the identity if `module` is None."""
        if module is None:
            return lambda x: x
        gain = float32_copy(module.weight.float() + 1 if self.is_gemma else module.weight)
        epsilon = self.config.rms_norm_eps
        return lambda x: mx.fast.rms_norm(x.astype(mx.float32), gain, epsilon)


class _Layer:
    """One decoder layer: attention, and then a gated MLP."""

    def __init__(self, module: Any, index: int, parts: _PartBuilder) -> None:
        config = parts.config
        attention = module.self_attn
        layer_type = config.layer_types[index] if hasattr(attention, "sliding_window") else None
        self.head_dim: int = attention.head_dim
        self.rope_name = layer_type if parts.is_gemma else None
        """Which of the model's RoPEs it uses, if there are several."""
        self._index = index
        self._window = config.sliding_window if layer_type == "sliding_attention" else None
        self._scale = attention.scaling
        self._uses_rope = getattr(attention, "use_rope", True)
        self._query = parts.linear(attention.q_proj)
        self._key = parts.linear(attention.k_proj)
        self._value = parts.linear(attention.v_proj)
        self._output = parts.linear(attention.o_proj)
        self._query_norm = parts.norm(getattr(attention, "q_norm", None))
        self._key_norm = parts.norm(getattr(attention, "k_norm", None))

        self._gate = parts.linear(module.mlp.gate_proj)
        self._up = parts.linear(module.mlp.up_proj)
        self._down = parts.linear(module.mlp.down_proj)
        self._activation = _ACTIVATIONS[_activation_name(config)]

        self._before_attention = parts.norm(module.input_layernorm)
        if parts.is_gemma:
            self._after_attention = parts.norm(module.post_attention_layernorm)
            self._before_mlp = parts.norm(module.pre_feedforward_layernorm)
            self._after_mlp = parts.norm(module.post_feedforward_layernorm)
        else:
            self._after_attention = self._after_mlp = parts.norm(None)
            self._before_mlp = parts.norm(module.post_attention_layernorm)

    def __call__(self, hidden: mx.array, rotation: Rotation, attention: CachedAttention) -> mx.array:
        """Return the new residual stream [sequences, tokens, hidden]."""
        attended = self._attend(self._before_attention(hidden), rotation, attention)
        hidden = hidden + self._after_attention(attended)
        return hidden + self._after_mlp(self._mlp(self._before_mlp(hidden)))

    def _attend(self, inputs: mx.array, rotation: Rotation, attention: CachedAttention) -> mx.array:
        queries = self._query_norm(self._split_heads(self._query(inputs)))
        keys = self._key_norm(self._split_heads(self._key(inputs)))
        values = self._split_heads(self._value(inputs))
        if self._uses_rope:
            queries = _rotate(queries, rotation)
            keys = _rotate(keys, rotation)
        output = attention.attend(self._index, queries, keys, values, self._scale, self._window)
        return self._output(output.swapaxes(1, 2).flatten(2))

    def _mlp(self, inputs: mx.array) -> mx.array:
        return self._down(self._activation(self._gate(inputs).astype(mx.float32)) * self._up(inputs))

    def _split_heads(self, projected: mx.array) -> mx.array:
        """Turn [sequences, tokens, heads × head_dim] into [sequences, heads, tokens, head_dim]."""
        return mx.unflatten(projected, -1, (-1, self.head_dim)).swapaxes(1, 2)


def _rotate(heads: mx.array, rotation: Rotation) -> mx.array:
    cosines, sines = rotation
    first_half, second_half = mx.split(heads, 2, axis=-1)
    return heads * cosines + mx.concatenate([-second_half, first_half], axis=-1) * sines


def _activation_name(config: Any) -> str:
    return config.hidden_activation if config.model_type in _GEMMA_TYPES else config.hidden_act


def _require_supported(policy: Policy) -> None:
    for config in (policy.model.config, policy.config):
        if config.model_type not in MODEL_TYPES:
            raise NotImplementedError(f"it runs {', '.join(MODEL_TYPES)}, and this is {config.model_type}")
    if _activation_name(policy.config) not in _ACTIVATIONS:
        raise NotImplementedError(f"it lacks the activation {_activation_name(policy.config)}")
    for setting in _UNSUPPORTED_SETTINGS:
        if getattr(policy.config, setting, None):
            raise NotImplementedError(f"it lacks {setting}")
