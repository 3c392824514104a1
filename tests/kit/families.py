"""Today's model families at a tiny size: real architectures and chat templates, with random weights."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

from kit.models import ARCHITECTURES, BOS, VOCABULARY

_DECODER = ARCHITECTURES["qwen3"] | {"max_position_embeddings": 4096}
_GEMMA3 = _DECODER | {
    "hidden_size": 48,  # Its square root, which scales the embeddings, is no bfloat16.
    "sliding_window": 8,
    "query_pre_attn_scalar": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
    "vision_use_head": False,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}

# Each family's model type, its config, its chat template, and the token that ends a turn.
# A template is named as trl ships it, or else by its model on the hub.
FAMILIES = {
    "qwen3": ("qwen3", _DECODER | {"tie_word_embeddings": True}, "qwen3", "<|im_end|>"),
    "qwen3_moe": ("qwen3_moe", _DECODER | _EXPERTS, "qwen3", "<|im_end|>"),
    "qwen3_5": ("qwen3_5_text", _DECODER | _LINEAR_ATTENTION, "qwen3_5_think", "<|im_end|>"),
    "llama3_2": (
        "llama",
        _DECODER | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE},
        "llama3_2",
        "<|eot_id|>",
    ),
    "gemma3_text": ("gemma3_text", _GEMMA3, "gemma3", "<end_of_turn>"),
    "gemma3": ("gemma3", _GEMMA3, "gemma3", "<end_of_turn>"),  # From 4B on it has a vision tower.
    "smollm3": (
        "smollm3",
        ARCHITECTURES["qwen2"] | {"no_rope_layer_interval": 2, "max_position_embeddings": 4096},
        "HuggingFaceTB/SmolLM3-3B",
        "<|im_end|>",
    ),
}


def family_model(family, seed=0, eos=1, **changes):
    """In float32, with every value a bfloat16. No norm's weights are left all ones or all zeros."""
    model_type, settings, _, _ = FAMILIES[family]
    ids = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": eos, "pad_token_id": None}
    settings = ids | settings | changes
    if model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION, "mm_tokens_per_image": 4}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
            parameter.copy_(parameter.bfloat16())
    return model


def save_family_model(folder, family, seed=0, **changes):
    from kit.tasks.templates import FOLDER, tokenizer_for  # It needs trl, which the models alone do not.

    _, _, template, eos = FAMILIES[family]
    is_on_hub = "/" in template
    path = hf_hub_download(template, "chat_template.jinja") if is_on_hub else FOLDER / f"{template}.jinja"
    tokenizer = tokenizer_for(Path(path).read_text(encoding="utf-8"), eos)
    family_model(family, seed, tokenizer.eos_token_id, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
