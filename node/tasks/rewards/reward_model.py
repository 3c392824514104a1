"""`builtin:reward_model`: a sequence classifier that scores each completion with its prompt."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedConfig

from ...errors import NodeError, describe_error
from ...policy.compute import choose_device
from ..task import Chat, as_chat
from .model_files import ModelFiles

MAX_DEFAULT_TOKENS = 8192
"""The most tokens of a text that are read unless `max_tokens` is set, however long the model's context is."""


class RewardModel:
    """Scores a group as TRL does with a reward model: by a logit for the prompt and the completion together.

    The options are described in `options.RewardModelOptions`. Only the texts of one group share a batch, so
    not even the rounding of a score depends on other groups.
    """

    def __init__(
        self,
        files: ModelFiles,
        output: str,
        include_prompt: bool,
        batch_tokens: int,
        device: str,
        dtype: str,
        label: str | None = None,
        chat_template: bool | None = None,
        special_tokens: bool | None = None,
        max_tokens: int | None = None,
    ) -> None:
        files.require_unchanged()
        transformers.logging.disable_progress_bar()
        config = _load_config(files)
        self._label_index = _find_label(config, label, files.name)
        self._tokenizer = _load_tokenizer(files)
        if chat_template and not self._tokenizer.chat_template:
            raise NodeError(f'finds no chat template in "{files.name}". Remove the option chat_template.')
        self._max_tokens = _token_limit(config, self._tokenizer, max_tokens, files.name)
        # A decoder's score is read at the last token that is not this one. TRL sets it in the same way.
        config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        try:
            self._device = choose_device(device)
        except NodeError as error:
            raise NodeError(f'cannot use its option "device". {error}') from None
        self._model = _load_classifier(files, config, getattr(torch, dtype)).to(self._device)
        self._output = output
        self._include_prompt = include_prompt
        self._batch_tokens = batch_tokens
        self._chat_template = chat_template
        self._special_tokens = config.num_labels != 1 if special_tokens is None else special_tokens

    def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        dialogues: list[Chat],
        log_metric: Callable[[str, float], None],
    ) -> list[float]:
        texts = []
        for prompt, completion, dialogue in zip(prompts, completions, dialogues, strict=True):
            # With tools, a chat's completion is its whole dialogue too, with the calls parsed as in TRL.
            messages = completion if isinstance(completion, list) and len(completion) > 1 else dialogue
            ids, is_truncated = self._encode(prompt, messages)
            log_metric("reward_model/truncated", is_truncated)
            texts.append(ids)
        scores = {}
        for batch in _batches(sorted(set(texts), key=lambda ids: (len(ids), ids)), self._batch_tokens):
            scores.update(zip(batch, self._score(batch), strict=True))
        return [scores[ids] for ids in texts]

    def _encode(self, prompt: str | Chat, messages: Chat) -> tuple[tuple[int, ...], bool]:
        """Return the tokens that the model reads, and whether the start of the text had to be dropped."""
        is_chat = not isinstance(prompt, str) or len(messages) > 1
        chat = [*as_chat(prompt), *messages] if self._include_prompt else messages
        wants_template = is_chat if self._chat_template is None else self._chat_template
        if chat and wants_template and self._tokenizer.chat_template:
            text = self._tokenizer.apply_chat_template(chat, tokenize=False)
            adds_special_tokens = False
        else:
            text = ("\n\n" if is_chat else "").join(message.get("content") or "" for message in chat)
            adds_special_tokens = self._special_tokens

        def encode(limit: int) -> list[int]:
            return self._tokenizer.encode(
                text, add_special_tokens=adds_special_tokens, truncation=True, max_length=limit
            )

        ids = encode(self._max_tokens + 1)
        if len(ids) > self._max_tokens:
            return tuple(encode(self._max_tokens)), True
        return tuple(ids or [self._tokenizer.pad_token_id]), False

    @torch.inference_mode()
    def _score(self, batch: Sequence[tuple[int, ...]]) -> list[float]:
        inputs = self._tokenizer.pad(
            {"input_ids": [list(ids) for ids in batch]},
            padding_side="right",
            return_attention_mask=True,
            return_tensors="pt",
        )
        logits = self._model(**inputs.to(self._device)).logits.float()  # [texts, labels]
        if self._output == "logit":
            return logits[:, self._label_index].tolist()
        config = self._model.config
        are_independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        probabilities = logits.sigmoid() if are_independent else logits.softmax(-1)
        return probabilities[:, self._label_index].tolist()


def _batches(texts: Sequence[tuple[int, ...]], max_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    """Split texts, shortest first, into batches of one text, or of up to `max_tokens` with padding."""
    batch: list[tuple[int, ...]] = []
    for ids in texts:
        if batch and (len(batch) + 1) * len(ids) > max_tokens:
            yield batch
            batch = []
        batch.append(ids)
    if batch:
        yield batch


def _load(auto_class: Any, files: ModelFiles, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(
            files.folder, local_files_only=True, trust_remote_code=False, **options
        )
    except Exception as error:  # transformers raises a dozen kinds for a model that it cannot load.
        raise NodeError(
            f'cannot load "{files.name}" ({describe_error(error)}). It needs a sequence classifier that '
            "transformers knows, with its tokenizer. A model's own code is never run."
        ) from None


def _load_config(files: ModelFiles) -> PreTrainedConfig:
    """Load the config, without the settings through which it could have transformers fetch a kernel."""
    config = _load(AutoConfig, files)
    if getattr(config, "quantization_config", None):
        raise NodeError(f'finds that "{files.name}" is quantized. Name the model that it was made from.')
    config._attn_implementation = None
    config._experts_implementation = None
    config.transformers_weights = None  # It could name a file that was not hashed.
    return config


def _load_tokenizer(files: ModelFiles) -> Any:
    tokenizer = _load(AutoTokenizer, files, truncation_side="left")
    # Without its files, transformers builds a tokenizer that has only the special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise NodeError(f'finds no tokenizer in "{files.name}". Save it there with save_pretrained.')
    if tokenizer.pad_token_id is None:
        if tokenizer.eos_token is None:
            raise NodeError(f'needs a padding or end-of-text token in the tokenizer of "{files.name}".')
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _load_classifier(files: ModelFiles, config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Load the weights. Refuse a model without a trained head, which transformers would make up at random."""
    model, loading_info = _load(
        AutoModelForSequenceClassification,
        files,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(loading_info["missing_keys"]):
        raise NodeError(
            f'finds no weights for {missing[0]} in "{files.name}", so its scores would be random. Name a '
            "model that was trained as a sequence classifier."
        )
    return model


def _find_label(config: PreTrainedConfig, label: str | None, name: str) -> int:
    """Return the index of the logit that is the score."""
    if not any(
        architecture.endswith("ForSequenceClassification") for architecture in config.architectures or ()
    ):
        kind = (config.architectures or ["model of unknown kind"])[0]
        raise NodeError(f'needs a sequence classifier, and "{name}" is a {kind}.')
    indices = {str(text): int(index) for index, text in (config.id2label or {}).items()}
    if label is None and config.num_labels == 1:
        return 0
    if label not in indices:
        problem = 'needs the option "label"' if label is None else f'finds no label "{label}"'
        raise NodeError(f'{problem}: "{name}" has the labels {", ".join(indices)[:300]}.')
    return indices[label]


def _token_limit(config: PreTrainedConfig, tokenizer: Any, max_tokens: int | None, name: str) -> int:
    """Return how many tokens of a text the model reads."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    # A tokenizer with no limit has a huge one. RoBERTa has two positions that no token can take.
    context = min(tokenizer.model_max_length, positions) if positions > 0 else tokenizer.model_max_length
    if max_tokens is None:
        return min(context, MAX_DEFAULT_TOKENS)
    if max_tokens > context:
        raise NodeError(f'has max_tokens = {max_tokens}, and "{name}" reads at most {context}. Lower it.')
    return max_tokens
