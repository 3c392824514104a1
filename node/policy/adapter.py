"""LoRA adapters through peft, which takes seconds to import, and so is imported only for a LoRA run."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from ...swarm.wire import derive
from ..errors import NodeError, describe_error
from ..recipe import Lora


def attach(model: PreTrainedModel, lora: Lora, *, skips_towers: bool = True) -> None:
    """Freeze the model, and inject a float32 LoRA adapter whose weights are not yet initialized.

    With `skips_towers`, a multimodal model's vision or audio tower is not adapted. No text passes through it.
    """
    from peft import LoraConfig, inject_adapter_in_model

    targets = _target_layers(model, lora, skips_towers)
    # A is [rank, in] and B is [out, rank], so it does not matter that Conv1D stores its weight transposed.
    adapter_size = lora.rank * sum(sum(layer.get_parameter("weight").shape) for layer in targets.values())
    model_size = model.num_parameters()
    if adapter_size > model_size:
        raise NodeError(
            f"lora.rank: at {lora.rank} the adapter has {adapter_size:,} values, and the model only "
            f"{model_size:,}. Lower it, or remove [lora] to train the whole model."
        )
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # pyright: ignore[reportArgumentType]
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
    )
    try:
        with no_init_weights():
            inject_adapter_in_model(config, model)
        if mismatched := sorted(_lora_layers(model).keys() ^ targets.keys()):
            raise ValueError(f"it treats {mismatched[0]} as part of a mixture of experts")
    except ValueError as error:
        raise NodeError(
            f"lora.targets: peft cannot adapt these layers of the model ({describe_error(error)}). "
            f"Name others, from: {_short_names(targets)}."
        ) from None
    for weight in lora_weights(model).values():
        weight.data = weight.data.float()


def language_model_prefix(model: PreTrainedModel) -> str:
    """Return how names in a multimodal model's language model start, or "" for a model of text alone."""
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next((f"{name}." for name, module in model.named_modules() if name and module is decoder), "")


def language_model_filter(model: PreTrainedModel) -> Callable[[str], bool]:
    """Return a test of whether a layer or tensor, by its name, is in the language model or the LM head."""
    lm_head = model.get_output_embeddings()
    head_prefixes = [f"{name}." for name, module in model.named_modules() if module is lm_head]
    prefixes = (language_model_prefix(model), *head_prefixes)
    return lambda name: f"{name}.".startswith(prefixes)


def lora_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the adapter's A and B matrices, if any, in name order and named as in peft's files."""
    weights = {
        f"{name}.{side}.weight": getattr(layer, side)["default"].weight
        for name, layer in _lora_layers(model).items()
        for side in ("lora_A", "lora_B")
    }
    return dict(sorted(weights.items()))


@torch.no_grad()
def initialize(model: PreTrainedModel, seed: int) -> None:
    """Initialize the adapter as peft does, with a uniform A and a zero B.

    A is made from random integers, so that its bits are the same on every machine.
    """
    for name, weight in lora_weights(model).items():
        if name.endswith("lora_B.weight"):
            weight.zero_()
        else:
            generator = np.random.Philox(key=int.from_bytes(derive("adapter", seed, name)[:16]))
            # The top 24 of 64 random bits, scaled to [-1, 1).
            uniform = (generator.random_raw(weight.numel()) >> 40) / (1 << 23) - 1
            fan_in = weight.shape[1]
            weight.copy_(torch.from_numpy(uniform / math.sqrt(fan_in)).float().view(weight.shape))


@contextmanager
def disabled(model: PreTrainedModel) -> Iterator[None]:
    """Disable the adapter within the block, so that the model computes as its base."""
    layers = _lora_layers(model).values()
    try:
        for layer in layers:
            layer.enable_adapters(False)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def merge(model: PreTrainedModel) -> None:
    """Merge the adapter into the base weights, and leave a model without one."""
    for name, layer in _lora_layers(model).items():
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    del model.peft_config


def save(
    model: PreTrainedModel,
    base_name: str | None,
    folder: Path,
    rename: Callable[[str], str | None] = lambda name: name,
) -> None:
    """Save the adapter as `PeftModel.save_pretrained` does, but without looking its base up on the hub.

    `rename` gives the name under which to save each layer and tensor, or None to leave it out.
    """
    config: Any = model.peft_config["default"]  # pyright: ignore[reportIndexIssue]
    config.base_model_name_or_path = base_name
    config.inference_mode = True
    # Restore the full names. peft shortens them, and on loading can take a short one to mean MoE experts.
    config.target_modules = [saved_name for name in _lora_layers(model) if (saved_name := rename(name))]
    config.save_pretrained(folder)
    tensors = {
        f"base_model.model.{saved_name}": weight.detach()
        for name, weight in lora_weights(model).items()
        if (saved_name := rename(name))
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _lora_layers(model: PreTrainedModel) -> dict[str, Any]:
    if not hasattr(model, "peft_config"):
        return {}
    from peft.tuners.lora import LoraLayer

    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def _target_layers(model: PreTrainedModel, lora: Lora, skips_towers: bool) -> dict[str, nn.Module]:
    """Return the layers that `lora.targets` names, or by default every linear layer but the LM head.

    A layer whose weight is tied is never a target, since merging would change the other layer too.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and uses[id(module.weight)] == 1
    }
    if skips_towers:
        is_in_language_model = language_model_filter(model)
        linear = {name: module for name, module in linear.items() if is_in_language_model(name)}
    for target in lora.targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            raise NodeError(
                f'lora.targets: "{target}" is not among the linear layers that this model can have adapted. '
                f"Choose from: {_short_names(linear)}."
            )
    if not lora.targets:
        lm_head = model.get_output_embeddings()
        return {name: module for name, module in linear.items() if module is not lm_head}
    suffixes = tuple(f".{target}" for target in lora.targets)
    return {name: module for name, module in linear.items() if f".{name}".endswith(suffixes)}


def _short_names(layers: Iterable[str]) -> str:
    """List the distinct last parts of layers' names, such as "q_proj, k_proj"."""
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
