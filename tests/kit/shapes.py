"""The sizes of real models, as configs from which a model with random weights can be built."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollswarm.node.policy import adapter
from rollswarm.node.policy.shape import ModelShape
from rollswarm.node.recipe import Lora


def _decoder(model_type, vocabulary, layers, hidden, mlp, heads, kv_heads, head_dim, tied=True):
    return {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "pad_token_id": None,  # Its random embedding would be zero, and the tiny tokenizer's BOS has that id.
        "tie_word_embeddings": tied,
        "max_position_embeddings": 32_768,
    }


SHAPES = {
    "SmolLM2-135M": _decoder("llama", 49_152, 30, 576, 1536, 9, 3, 64),
    "Qwen3-0.6B": _decoder("qwen3", 151_936, 28, 1024, 3072, 16, 8, 128),
    "Gemma-3-1B": _decoder("gemma3_text", 262_144, 26, 1152, 6912, 4, 1, 256) | {"sliding_window": 512},
    "Llama-3.2-1B": _decoder("llama", 128_256, 16, 2048, 8192, 32, 8, 64),
    "Qwen3-shaped-1.5B": _decoder("qwen3", 151_936, 24, 2048, 6144, 16, 8, 128),  # The 1.7B, less 4 layers.
    "Qwen3-1.7B": _decoder("qwen3", 151_936, 28, 2048, 6144, 16, 8, 128),
    "Llama-3.2-3B": _decoder("llama", 128_256, 28, 3072, 8192, 24, 8, 128),
    "Qwen3-4B": _decoder("qwen3", 151_936, 36, 2560, 9728, 32, 8, 128),
    "Qwen3-8B": _decoder("qwen3", 151_936, 36, 4096, 12_288, 32, 8, 128, tied=False),
}


def config_of(name, **changes):
    return AutoConfig.for_model(**SHAPES[name] | changes)


def shape_of(name, lora=False):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(name))
        if lora:
            adapter.attach(model, Lora())
    return ModelShape.of(model)


def save_random_model(folder, config, tokenizer):
    """Write a model with random bfloat16 weights."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
