"""Settings that people bring from TRL, peft and verl, and what to tell them. See docs/from-trl.md."""

RENAMED = {
    "model_name_or_path": "model.name",
    "dataset_name": "tasks.source",
    "train_dataset": "tasks.source",
    "eval_dataset": "tasks.held_out",
    "reward_funcs": "rewards.use",
    "reward_weights": "rewards.weight",
    "num_generations": "sampling.group_size",
    "max_completion_length": "sampling.max_tokens",
    "max_new_tokens": "sampling.max_tokens",
    "max_response_length": "sampling.max_tokens",
    "stop_strings": "sampling.stop",
    "max_steps": "training.steps",
    "total_training_steps": "training.steps",
    "train_batch_size": "training.groups_per_step",
    "lr": "training.learning_rate",
    "lr_scheduler_type": "training.schedule",
    "lr_warmup_steps": "training.warmup_steps",
    "data_seed": "training.seed",
    "save_steps": "training.checkpoint_every",
    "eval_steps": "eval.every",
    "loss_type": "loss.name",
    "beta": "loss.kl",
    "kl_loss_coef": "loss.kl",
    "epsilon": "loss.clip_low and loss.clip_high",
    "clip_ratio_low": "loss.clip_low",
    "epsilon_high": "loss.clip_high",
    "clip_ratio_high": "loss.clip_high",
    "delta": "loss.max_ratio",
    "entropy_coef": "loss.entropy",
    "entropy_coeff": "loss.entropy",
    "mask_truncated_completions": "loss.mask_truncated",
    "lora_adapter_path": "lora.init",
    "r": "lora.rank",
    "lora_r": "lora.rank",
    "lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
    "lora_target_modules": "lora.targets",
}

_ADVICE = {
    "top_p top_k min_p": (
        "is not supported: honest workers' tokens would flip across its edge and fail their proofs. "
        "Lower the temperature instead"
    ),
    "repetition_penalty": (
        "is not supported: a proof checks each token against the model's own distribution. "
        "Penalise repetition with a reward instead"
    ),
    "trust_remote_code": "is not supported: a worker runs none of the owner's code",
    "lora_dropout disable_dropout": "is not a setting: dropout is always off, so that a step can be replayed",
    "per_device_train_batch_size gradient_accumulation_steps generation_batch_size": (
        "is not a setting. Set training.groups_per_step, the tasks in a step; memory is managed for you"
    ),
    "steps_per_generation num_iterations": (
        "is not a setting: each rollout is learned from once. training.max_lag lets generation run ahead"
    ),
    "num_train_epochs": "is not a setting. Set training.steps to epochs × tasks / training.groups_per_step",
    "warmup_ratio": "is not a setting. Set training.warmup_steps to that share of training.steps",
    "importance_sampling_level": 'is not a setting. For one ratio a sequence, set loss.name to "gspo"',
    "max_tool_calling_iterations": "is not a setting. Set episodes.max_turns to one more than that",
    "fsdp fsdp_config deepspeed": "is not a setting. To shard the trainer, start it under torchrun",
    "output_dir": "is not a setting. Name the run's folder with --dir",
    "bf16 fp16": "is not a setting. Set training.precision, and verification.numerics for workers",
}
ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}

WITHOUT_COUNTERPART = (
    *("vllm_*", "use_vllm", "*transformers_*", "ds3_*", "fsdp_*", "ddp_*", "dataloader_*"),
    *("sapo_*", "vespo_*", "*ref_model*", "entropy_coef_*", "entropy_target", "use_adaptive_entropy"),
    *("log_*", "logging_*", "report_to", "run_name", "hub_*", "push_to_hub", "save_*", "adam_*", "optim"),
    *("*_kwargs", "*_strategy", "*_eval", "*_eval_batch_size", "eval_on_start"),
    *("cache_implementation", "cast_lm_head_to_fp32", "router_aux_loss_coef", "pad_to_multiple_of"),
    *("shuffle_dataset", "remove_unused_columns", "multi_objective_aggregation", "top_entropy_quantile"),
    *("off_policy_mask_threshold", "use_bias_correction_kl", "use_cpu"),
    *("num_completions_to_print", "resume_from_checkpoint", "*best_model*", "torch_compile", "use_liger_*"),
)
"""As shell patterns. Some are close to names of ours that mean something else."""
