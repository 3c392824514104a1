"""What each field of TRL's `GRPOConfig` means here, and which of its values a run already honours.

A value is accepted only if the run would do the same without it. docs/migrating.md has the same in tables.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

Values = Mapping[str, Any]
"""Pasted fields by TRL's names, or a run's settings by names such as "loss.kl"."""

_EMPTY = (None, "", [], {})
_NO = (False, None)
_EITHER = (True, False, None)

COUNTERPARTS = {
    "temperature": "sampling.temperature",
    "num_generations": "sampling.group_size",
    "max_completion_length": "sampling.max_tokens",
    "chat_template_kwargs": "tasks.chat_template_kwargs",
    "max_steps": "training.steps",
    "learning_rate": "training.learning_rate",
    "lr_scheduler_type": "training.schedule",
    "warmup_steps": "training.warmup_steps",
    "weight_decay": "training.weight_decay",
    "max_grad_norm": "training.max_grad_norm",
    "seed": "training.seed",
    "data_seed": "training.seed",
    "save_steps": "training.checkpoint_every",
    "gradient_checkpointing": "training.gradient_checkpointing",
    "activation_checkpointing": "training.gradient_checkpointing",
    "eval_steps": "eval.every",
    "loss_type": "loss.name",
    "beta": "loss.kl",
    "epsilon": "loss.clip_low and loss.clip_high",
    "epsilon_high": "loss.clip_high",
    "delta": "loss.max_ratio",
    "entropy_coef": "loss.entropy",
    "mask_truncated_completions": "loss.mask_truncated",
    "scale_rewards": "loss.scale_rewards",
    "reward_weights": "rewards.weight",
    "run_name": "name",
}
"""Our name for each field that we have too."""

NONE_BY_DEFAULT = {
    *("chat_template_kwargs", "data_seed", "gradient_checkpointing", "activation_checkpointing"),
    *("eval_steps", "epsilon_high", "delta", "reward_weights", "run_name"),
}
"""Those of `COUNTERPARTS` that are unset in TRL by default, so that None is the same as leaving them out."""


class _Topic(NamedTuple):
    """Fields that we do not have, for one reason."""

    advice: str
    """What to do instead. It follows a field's name."""
    accepted: dict[str, tuple[Any, ...]]
    """Each field's values that ask for nothing but what every run does. `_expected_values` adds to them."""


def _unsupported(reason: str, **accepted: tuple[Any, ...]) -> _Topic:
    return _Topic(f"is not supported: {reason}", accepted)


def _unneeded(reason: str, **accepted: tuple[Any, ...]) -> _Topic:
    return _Topic(f"is not needed: {reason}", accepted)


def _replaced(remedy: str, **accepted: tuple[Any, ...]) -> _Topic:
    return _Topic(f"is not a setting. {remedy}", accepted)


_TOPICS = (
    # Generation.
    _unsupported(
        "honest workers' tokens would flip across its edge and fail their proofs. "
        "Lower the temperature instead",
        top_p=(1, None),
        top_k=(0, -1, None),
        min_p=(0, None),
    ),
    _unsupported(
        "a proof checks each token against the model's own distribution. Reward the form that you want, and "
        "put stop strings in sampling.stop",
        repetition_penalty=(1, None),
        generation_kwargs=_EMPTY,
        vllm_structured_outputs_regex=_EMPTY,
        vllm_guided_decoding_regex=_EMPTY,
    ),
    _unsupported("prompts are never cut. Remove long ones from your tasks", max_prompt_length=(None,)),
    _replaced("Set episodes.max_turns to one more than that", max_tool_calling_iterations=(None,)),
    _unneeded(
        "each worker runs its own engine, which --engine chooses",
        use_vllm=_NO,
        vllm_mode=("colocate",),
        vllm_model_impl=("vllm",),
        vllm_enable_sleep_mode=_NO,
        vllm_gpu_memory_utilization=(0.3,),
        vllm_max_model_length=(None,),
        vllm_tensor_parallel_size=(1,),
        cache_implementation=(None,),
        use_transformers_continuous_batching=_NO,
        transformers_continuous_batching_config=_EMPTY,
        use_transformers_paged=_NO,
        ds3_gather_for_generation=(True,),
        use_cache=_NO,
    ),
    _unneeded(
        "workers join with the invite that `rollswarm train` prints",
        vllm_server_base_url=(None,),
        vllm_server_host=("0.0.0.0",),
        vllm_server_port=(8000,),
        vllm_server_timeout=(240,),
        vllm_group_port=(51216,),
    ),
    # The batch and the optimizer.
    _replaced(
        "Set training.groups_per_step to the completions in a step divided by sampling.group_size; memory is "
        "managed for you",
        per_device_train_batch_size=(),
        gradient_accumulation_steps=(1,),
        generation_batch_size=(None,),
        auto_find_batch_size=_NO,
    ),
    _unsupported(
        "each rollout is trained on once. training.max_lag lets generation run ahead",
        steps_per_generation=(None,),
        num_iterations=(1,),
    ),
    _replaced("Set training.steps to epochs × tasks / training.groups_per_step", num_train_epochs=()),
    _replaced("Set training.warmup_steps to that share of training.steps", warmup_ratio=(0, None)),
    _unsupported(
        "the optimizer is always AdamW with TRL's defaults, because trainers exchange its state",
        optim=("adamw_torch", "adamw_torch_fused"),
        optim_args=_EMPTY,
        optim_target_modules=_EMPTY,
        adam_beta1=(0.9,),
        adam_beta2=(0.999,),
        adam_epsilon=(1e-8,),
    ),
    _unsupported("training.schedule has no options", lr_scheduler_kwargs=_EMPTY),
    # The loss.
    _replaced('For one ratio a sequence, set loss.name to "gspo"', importance_sampling_level=()),
    _unsupported("the KL term is always weighted by the importance ratio", use_bias_correction_kl=(True,)),
    _unsupported("the loss is always averaged over the whole batch", average_tokens_across_devices=(True,)),
    _unneeded(
        "the trainer computes the old log-probabilities itself, as it checks each proof",
        vllm_importance_sampling_correction=_EITHER,
        vllm_importance_sampling_mode=("sequence_mask",),
        vllm_importance_sampling_clip_max=(3,),
        vllm_importance_sampling_clip_min=(None,),
        vllm_importance_sampling_cap=(None,),
    ),
    _unsupported(
        "it needs the whole batch at once, and each trainer sees only its part",
        multi_objective_aggregation=("sum_then_normalize",),
        top_entropy_quantile=(1,),
        router_aux_loss_coef=(0, None),
    ),
    _unsupported(
        "the weight of the entropy bonus is fixed. You can amend loss.entropy while the run trains",
        use_adaptive_entropy=_NO,
        entropy_coef_min=(0,),
        entropy_coef_max=(1,),
        entropy_coef_delta=(0.005,),
        entropy_target=(0.2,),
    ),
    _unsupported(
        "the reference is always the starting model",
        sync_ref_model=_NO,
        ref_model_mixup_alpha=(0.6,),
        ref_model_sync_steps=(512,),
    ),
    _unsupported(
        "no built-in loss has it. Write your own, and name it as loss.use",
        sapo_temperature_neg=(1.05,),
        sapo_temperature_pos=(1,),
        vespo_k_pos=(2,),
        vespo_lambda_pos=(3,),
        vespo_k_neg=(3,),
        vespo_lambda_neg=(2,),
        off_policy_mask_threshold=(None,),
        label_smoothing_factor=(0,),
    ),
    # The model and the devices.
    _unsupported("a worker runs none of the owner's code", trust_remote_code=_NO),
    _unsupported(
        "every peer must build the same model from its config. A revision goes in model.revision",
        model_init_kwargs=_EMPTY,
    ),
    _unsupported(
        "dropout and noise are always off, so that a step can be replayed",
        disable_dropout=(True,),
        neftune_noise_alpha=(None,),
    ),
    _replaced(
        "Set training.precision, and verification.numerics for workers",
        bf16=(None,),
        fp16=_NO,
        tf32=_NO,
        bf16_full_eval=_NO,
        fp16_full_eval=_NO,
        cast_lm_head_to_fp32=_NO,
    ),
    _unsupported(
        "trainers run the plain transformers model",
        torch_compile=_NO,
        torch_compile_backend=(None,),
        torch_compile_mode=(None,),
        use_liger_kernel=_NO,
        use_liger_loss=_NO,
        liger_kernel_config=_EMPTY,
    ),
    _unneeded(
        "memory is managed for you",
        gradient_checkpointing_kwargs=_EMPTY,
        activation_checkpointing_kwargs=_EMPTY,
        torch_empty_cache_steps=(None,),
        pad_to_multiple_of=("auto", None),
    ),
    _unneeded("pass --device cpu", use_cpu=_NO),
    _unneeded("trainers always use deterministic kernels", full_determinism=_EITHER),
    _replaced(
        "To shard the trainer, start it under torchrun",
        fsdp=(False, *_EMPTY),
        fsdp_config=_EMPTY,
        deepspeed=_EMPTY,
        accelerator_config=_EMPTY,
        parallelism_config=_EMPTY,
        local_rank=(-1,),
        ddp_find_unused_parameters=(None,),
        ddp_bucket_cap_mb=(None,),
        ddp_broadcast_buffers=(None,),
        ddp_static_graph=(None,),
        ddp_backend=(None,),
        ddp_timeout=(1800,),
    ),
    # The data.
    _unsupported(
        "tasks are always shuffled, using training.seed",
        shuffle_dataset=(True,),
        train_sampling_strategy=("random",),
        length_column_name=("length",),
    ),
    _unneeded("reward functions get every column", remove_unused_columns=_NO, label_names=_EMPTY),
    _unneeded(
        "there is no data loader",
        dataloader_drop_last=_NO,
        dataloader_num_workers=(0,),
        dataloader_pin_memory=_EITHER,
        dataloader_persistent_workers=_NO,
        dataloader_prefetch_factor=(None,),
        dataloader_multiprocessing_context=(None,),
        dataloader_in_order=(True,),
    ),
    # Evaluation.
    _replaced("Set eval.every, or eval.tasks = 0 to hold nothing out", eval_strategy=()),
    _unneeded(
        "the base model and the last step are always evaluated, with one sample a task. For more, use "
        "`rollswarm eval`",
        num_generations_eval=(1, None),
        eval_on_start=_EITHER,
        eval_delay=(0,),
        per_device_eval_batch_size=(8,),
        eval_accumulation_steps=(None,),
        eval_do_concat_batches=(True,),
        eval_use_gather_object=_NO,
        batch_eval_metrics=_NO,
        prediction_loss_only=_NO,
        include_for_metrics=_EMPTY,
    ),
    _unneeded("the command decides what is done", do_train=_EITHER, do_eval=_EITHER, do_predict=_NO),
    # Saving and logging.
    _replaced("Name the run's folder with --dir", output_dir=("trainer_output", None)),
    _unneeded(
        "every step is on disk, and `rollswarm train --dir DIR` resumes from the last",
        resume_from_checkpoint=_EITHER,
        save_strategy=("steps",),
        save_total_limit=(None,),
        save_only_model=_NO,
        save_on_each_node=_NO,
        enable_jit_checkpoint=_NO,
        ignore_data_skip=_NO,
        restore_callback_states_from_checkpoint=_NO,
        overwrite_output_dir=_NO,
    ),
    _unneeded(
        "`rollswarm export --step best` writes the step with the best held-out score",
        load_best_model_at_end=_NO,
        metric_for_best_model=(None,),
        greater_is_better=(None,),
    ),
    _unneeded(
        "upload with `rollswarm export --push REPO`, which uses the token of `hf auth login`",
        push_to_hub=_NO,
        hub_model_id=(None,),
        hub_token=("<HUB_TOKEN>", None),  # What `GRPOConfig.to_dict` puts in its place.
        hub_private_repo=(None,),
        hub_strategy=("every_save",),
        hub_always_push=_NO,
        hub_revision=(None,),
    ),
    _unneeded(
        "trainers store every step's completions, and `rollswarm rollouts` writes them to a file",
        log_completions=_EITHER,
        num_completions_to_print=(None,),
        log_unique_prompts=_NO,
        log_completions_hub_repo=(None,),
        log_multimodal=_EITHER,
    ),
    _unneeded(
        "every step is logged to metrics.jsonl. For charts, pass --dashboard, --tensorboard or --wandb",
        report_to=("none", ["none"], *_EMPTY),
        project=("huggingface",),
        trackio_space_id=(None,),
        trackio_bucket_id=(None,),
        trackio_static_space_id=(None,),
        logging_dir=(None,),
        logging_strategy=("steps",),
        logging_steps=(1, 10),
        logging_first_step=_EITHER,
        logging_nan_inf_filter=(True,),
        log_on_each_node=(True,),
        log_level=("passive",),
        log_level_replica=("warning",),
        disable_tqdm=_NO,
        include_num_input_tokens_seen=("no", False),
        skip_memory_metrics=(True,),
        debug=_EMPTY,
    ),
)
_TOPIC_OF = {name: topic for topic in _TOPICS for name in topic.accepted}

FIELDS = frozenset(COUNTERPARTS.keys() | _TOPIC_OF.keys())
"""Every field that we know, which includes a few of earlier releases of TRL."""

_DEFAULT_DEVICE_BATCH = 8
_MAX_SHOWN_CHARS = 60


def is_honoured(name: str, pasted: Values, ours: Values) -> bool:
    """Return whether a run with the settings `ours` does what the field `name` of `pasted` asks for.

    `ours` lacks any setting whose value is not known yet.
    """
    accepted = list(_TOPIC_OF[name].accepted[name]) if name in _TOPIC_OF else []
    if name in NONE_BY_DEFAULT:
        accepted.append(None)
    if name == "max_steps":
        accepted.append(-1)  # TRL's way to leave it unset.
    if ours:
        accepted += _expected_values(name, pasted, ours)
    return any(_is_same(pasted[name], value) for value in accepted)


def explain_field(name: str, ours: Values) -> str:
    """Say what to do with a field that the run does not honour, in words that follow its name."""
    if name in _TOPIC_OF:
        return f"{_TOPIC_OF[name].advice}."
    counterpart = COUNTERPARTS[name]
    if name == "epsilon_high" and ours.get("loss.name") == "cispo":
        counterpart = "loss.max_ratio"
    section, _, key = counterpart.rpartition(".")
    if key == name:
        sentence = f"belongs under [{section}]."
    else:
        sentence = f"is called {counterpart} here{'' if section else ', above the first section'}."
    value = ours.get(counterpart)
    if value in _EMPTY:
        return sentence
    shown = str(value).lower() if isinstance(value, bool) else repr(value)[:_MAX_SHOWN_CHARS]
    return f"{sentence} This run has {shown}."


def _expected_values(name: str, pasted: Values, ours: Values) -> list[Any]:
    """List the values of a field with which TRL would do what this run does."""
    loss = ours["loss.name"]
    completions = ours["training.groups_per_step"] * ours["sampling.group_size"]
    accumulation = _count(pasted, "gradient_accumulation_steps", 1)
    device_batch = _count(pasted, "per_device_train_batch_size", _DEFAULT_DEVICE_BATCH)
    match name:
        case "per_device_train_batch_size" | "gradient_accumulation_steps":
            return [pasted[name]] if device_batch * accumulation == completions else []
        case "generation_batch_size":
            return [completions]
        case "steps_per_generation":
            return [accumulation]
        case "num_train_epochs":  # TRL ignores it if it has a number of steps.
            return [pasted[name]] if _count(pasted, "max_steps", 0) else []
        case "max_tool_calling_iterations":
            return [ours["episodes.max_turns"] - 1]
        case "lr_scheduler_type" if ours["training.schedule"] == "constant":  # TRL's has no warm-up.
            return ["constant_with_warmup", *([] if ours["training.warmup_steps"] else ["constant"])]
        case "eval_strategy":
            return ["no" if ours["eval.tasks"] == 0 else "steps"]
        case "bf16":
            return [ours["training.precision"] != "float32"]
        case "scale_rewards":
            return [ours["loss.scale_rewards"], ours["loss.scale_rewards"] == "group"]
        case "importance_sampling_level":
            return ["sequence" if loss == "gspo" else "token"]
        case "loss_type" | "epsilon" | "epsilon_high" | "delta" if ours["loss.use"]:
            return []
        case "loss_type" if loss == "gspo":
            return ["grpo"] if _is_same(pasted.get("importance_sampling_level"), "sequence") else []
        case "epsilon" if loss == "cispo":  # Neither TRL's cispo nor ours has a clip.
            return [pasted[name]]
        case "epsilon":  # Without `epsilon_high`, it is the upper clip too.
            has_own_high = pasted.get("epsilon_high") is not None
            is_symmetric = ours["loss.clip_low"] == ours["loss.clip_high"]
            return [ours["loss.clip_low"]] if has_own_high or is_symmetric else []
        case "epsilon_high" if loss == "cispo":
            return [ours["loss.max_ratio"]]
    counterpart = COUNTERPARTS.get(name, "")
    return [ours[counterpart]] if counterpart in ours else []


def _count(pasted: Values, name: str, default: int) -> int:
    """Return a field that should be a positive whole number, or 0 if it is not."""
    value = pasted.get(name, default)
    return value if type(value) is int and value > 0 else 0


def _is_same(given: Any, value: Any) -> bool:
    """Compare plain values, in which 1 equals 1.0 but not true. Any other object equals nothing."""
    if isinstance(given, Enum):
        given = given.value
    if isinstance(given, list | tuple) and isinstance(value, list):
        return len(given) == len(value) and all(map(_is_same, given, value))
    if isinstance(given, dict) and isinstance(value, dict):
        return given.keys() == value.keys() and all(_is_same(given[key], value[key]) for key in given)
    is_plain = isinstance(given, str | int | float | None)
    return is_plain and isinstance(given, bool) == isinstance(value, bool) and given == value
