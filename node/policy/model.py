"""The policy: a transformers model whose weights can be serialized, hashed and patched.

Its weights are bfloat16 values, whichever dtype it computes in, so every node can have the same bits.
While it computes in float16, the few values that float16 cannot hold are kept aside.
In a LoRA run those weights are a frozen base, and a version is the adapter's weights, which are float32.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...swarm.wire import derive
from ..records import Job, unpack_ids
from . import adapter
from .compact import CompactWeight, stored
from .cpu_half import fast_cpu_half
from .float16 import LostValues, restore_in_place, round_in_place
from .hashing import Hasher, TreeHasher
from .linear import use_fast_layers
from .memory_plan import MemoryPlan, default_plan
from .patch import Patcher, PieceReader, to_bits, write_patch
from .placement import compact_view, replace_parameters
from .shape import ModelShape
from .timers import Timers

_HASH_CHUNK_SIZE = 1 << 18
"""How many values are hashed at once by one CPU thread. So few stay in cache between rounding and hashing."""
_TRANSFER_CHUNK_SIZE = 1 << 23
"""How many values are loaded or serialized at once. One embedding matrix may take over a gigabyte."""
_WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")


class Policy:
    """A causal language model, with or without a LoRA adapter, that holds one version of a run's weights."""

    def __init__(
        self, model: PreTrainedModel, plan: MemoryPlan | None = None, *, is_tree_hashed: bool = False
    ) -> None:
        # Dropout stays off in training too: verifying a proof and replaying a step both need determinism.
        self.model = model.eval()
        self.plan = plan or default_plan(model.device)
        self.timers = Timers()
        self.device = model.device
        self.config = model.config.get_text_config()
        lora_weights = adapter.lora_weights(model)
        use_fast_layers(model, lora_weights.values())
        self._model_tensors = _distinct_tensors(model, lora_weights.values())
        """Every tensor but an adapter's."""
        self.has_adapter = bool(lora_weights)
        self.tensors = lora_weights if self.has_adapter else self._model_tensors
        """The tensors that are trained and published, in name order. A tied tensor appears once."""
        self.base = self._model_tensors if self.has_adapter else {}
        """The frozen tensors under an adapter."""
        self.base_hash: bytes | None = None
        """The hash of `base` as it was loaded, or None until it has been."""
        self.is_tree_hashed = is_tree_hashed
        """Whether a version's hash is the tree hash (see `hashing`), and not one SHA-256 of its bytes."""
        self.precision = torch.float32 if self.has_adapter else torch.bfloat16
        """The dtype in which `tensors` are published, whichever dtype the model computes in."""
        self._compact_views: dict[str, dict[torch.dtype, Tensor]] = {
            name: {tensor.dtype: tensor}
            for name, tensor in self._model_tensors.items()
            if isinstance(tensor, CompactWeight)
        }
        """Each compact weight's parameter in every dtype that it has had. All are over the same memory."""
        self._lost_in_float16: dict[str, LostValues] = {}
        """By the name of each tensor that is rounded to float16 at present."""
        self._patcher = Patcher(list(self.tensors.values()), self.precision)
        self._forward_parameters = inspect.signature(model.forward).parameters

    @cached_property
    def shape(self) -> ModelShape:
        """The sizes that decide how much memory the model takes."""
        return ModelShape.of(self.model)

    @property
    def vocab_size(self) -> int:
        """The number of token ids that the model has."""
        return self.config.vocab_size

    @property
    def max_sequence_length(self) -> int:
        """The longest sequence that the run may use, in tokens."""
        return self.shape.context

    @property
    def cache_token_bytes(self) -> int:
        """The memory that one token's keys and values take, in the dtype that the model computes in."""
        return self.shape.cache_per_token * self.model.dtype.itemsize

    @property
    def attention_windows(self) -> set[int]:
        """The sizes of the sliding or chunked attention windows that the model's config declares."""
        sizes = (getattr(self.config, name, None) for name in _WINDOW_SETTINGS)
        return {size for size in sizes if isinstance(size, int) and size > 0}

    @property
    def size(self) -> int:
        """The size of one serialized version, in bytes."""
        return self.precision.itemsize * sum(tensor.numel() for tensor in self.tensors.values())

    @property
    def base_size(self) -> int:
        """The size of an adapter's serialized base model in bytes, or 0 without an adapter."""
        return torch.bfloat16.itemsize * sum(tensor.numel() for tensor in self.base.values())

    def can_run(self, job: Job) -> bool:
        """Return whether the token ids and lengths of an untrusted job are within the model's limits."""
        for row in job.rows:
            prompt = unpack_ids(row.prompt)
            if max(prompt) >= self.vocab_size or len(prompt) + row.limit > self.max_sequence_length:
                return False
        return True

    def cast(self, dtype: torch.dtype) -> None:
        """Switch the dtype that the model computes in. An adapter stays float32.

        Casting back gives the same values in the same parameters, with any gradient that those had. A compact
        weight keeps its memory, so a model that fits in one dtype fits in the others.
        """
        tensors = self._model_tensors
        replacements: dict[Tensor, Tensor] = {}
        try:
            for name, tensor in tensors.items():
                if tensor.dtype != dtype and (cast := self._cast_tensor(name, dtype)) is not tensor:
                    tensors[name] = replacements[tensor] = cast
        finally:  # Even if memory ran out halfway, so that another cast can put the model right.
            if replacements:
                replace_parameters(self.model, lambda parameter: replacements.get(parameter, parameter))

    def _cast_tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        """Convert one tensor by way of bfloat16, and return it, or the parameter that must replace it."""
        tensor = self._model_tensors[name]
        views = self._compact_views.get(name)
        values = stored(tensor)
        if name in self._lost_in_float16:
            restore_in_place(values, self._lost_in_float16[name])
            del self._lost_in_float16[name]
            values = values.view(torch.bfloat16)
            if views is None:
                tensor.data = values
        if dtype == torch.float16:
            values = values.bfloat16()
            self._lost_in_float16[name] = LostValues.of(values)
            round_in_place(values)
            values = values.view(torch.float16)
        if views is None:
            tensor.data = values.to(dtype)
            return tensor
        if dtype not in views:
            views[dtype] = compact_view(tensor, dtype)
        return views[dtype]

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Compute in `dtype` within the block."""
        previous_dtype = self.model.dtype
        try:
            self.cast(dtype)
            yield
        finally:
            self.cast(previous_dtype)

    def _unrounded(self, tensors: dict[str, Tensor]) -> AbstractContextManager[None]:
        """Return a context in which `tensors` hold their exact values, to be read or changed."""
        if tensors is self._model_tensors and self._lost_in_float16:
            return self.computing_in(torch.bfloat16)
        return nullcontext()

    def without_adapter(self) -> AbstractContextManager[None]:
        """Return a context in which the adapter is disabled. Leave it before any backward pass."""
        assert self.has_adapter, "a whole model has no base to fall back on"
        return adapter.disabled(self.model)

    def accepts_argument(self, name: str) -> bool:
        """Return whether the model's `forward` has a parameter of this name."""
        return name in self._forward_parameters

    def logits(self, keep: Tensor, **inputs: Any) -> Tensor:
        """Run a forward pass, and return float32 logits [batch, keep, vocabulary] at the positions in `keep`.

        Where the model allows it, the LM head runs on those positions alone.
        """
        with fast_cpu_half(self.device, self.model.dtype):
            if self.accepts_argument("logits_to_keep"):
                return self.model(**inputs, logits_to_keep=keep).logits.float()
            return self.model(**inputs).logits[:, keep].float()

    def layout_hash(self) -> bytes:
        """Return a hash of every tensor's name and shape, and of whether versions have the tree hash."""
        layout = [f"{name}{list(tensor.shape)}" for name, tensor in (self.base | self.tensors).items()]
        return derive(*layout, "tree hash") if self.is_tree_hashed else derive(*layout)

    def published_bits(self, values: Tensor) -> Tensor:
        """Round values to `precision`, and return their bits in host memory, as flat int16."""
        return to_bits(values, self.precision)

    def new_hasher(self) -> Hasher:
        """Return a hasher that gives a version's hash once it has been fed that version's serialized bytes.

        It uses no more threads than torch may. An adapter's hasher already holds the hash of the base.
        """
        if self.is_tree_hashed:
            return TreeHasher(torch.get_num_threads())
        return hashlib.sha256(self.base_hash or b"")

    def hash(self) -> bytes:
        """Return the hash of the published weights, which is what the ledger records for a version."""
        assert self.base_hash or not self.has_adapter, "an adapter's hash covers its base"
        with self.timers.measure("patching"), self._unrounded(self.tensors):
            return _hash_tensors(self.new_hasher(), self.tensors.values(), self.precision)

    def serialize(self) -> Iterator[bytes]:
        """Yield the raw bytes of the published tensors, in name order."""
        with self._unrounded(self.tensors):
            for tensor in self.tensors.values():
                for chunk in stored(tensor).reshape(-1).split(_TRANSFER_CHUNK_SIZE):
                    yield self.published_bits(chunk).numpy().tobytes()

    def load(self, pieces: Iterable[bytes]) -> None:
        """Load a version from the bytes that `serialize` gave. They may come in pieces of any size."""
        with self._unrounded(self.tensors):
            _load_tensors(self.tensors, self.precision, pieces)

    def load_base(self, pieces: Iterable[bytes]) -> None:
        """Load the frozen base from the bytes that `serialize` gave for the model without an adapter."""
        self.base_hash = None
        with self._unrounded(self.base):
            _load_tensors(self.base, torch.bfloat16, pieces)
            self.base_hash = _hash_tensors(hashlib.sha256(), self.base.values(), torch.bfloat16)

    def patch_from(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Yield a single patch that leads from the serialized version in `pieces` to the current weights."""
        with self._unrounded(self.tensors):
            old_bits = split_serialized(self.tensors, self.precision, pieces)
            yield from write_patch((bits, self.published_bits(tensor)) for tensor, bits in old_bits)

    def apply_patch(self, patch: Callable[[], Iterable[bytes]], *, undo: bool = False) -> None:
        """Move from a patch's parent version to its own, or back with `undo`.

        `patch` is called for the patch's pieces each time that they have to be read. A malformed patch raises
        BadMessage and changes nothing.
        """
        with self.timers.measure("patching"), self._unrounded(self.tensors):
            self._patcher.apply(patch, undo)


def _hash_tensors(hasher: Hasher, tensors: Iterable[Tensor], precision: torch.dtype) -> bytes:
    # A large chunk is rounded by all of torch's threads, and has leaves for all of the hasher's.
    cpu_chunk_size = _TRANSFER_CHUNK_SIZE if isinstance(hasher, TreeHasher) else _HASH_CHUNK_SIZE
    for tensor in tensors:
        chunk_size = cpu_chunk_size if tensor.is_cpu else _TRANSFER_CHUNK_SIZE
        for chunk in stored(tensor).reshape(-1).split(chunk_size):
            hasher.update(to_bits(chunk, precision).numpy().data)
    return hasher.digest()


@torch.no_grad()
def _load_tensors(tensors: dict[str, Tensor], precision: torch.dtype, pieces: Iterable[bytes]) -> None:
    reader = PieceReader(pieces)
    for tensor in tensors.values():
        for chunk in stored(tensor).view(-1).split(_TRANSFER_CHUNK_SIZE):
            chunk.copy_(_read_values(reader, chunk.numel(), precision))


def _read_values(reader: PieceReader, count: int, precision: torch.dtype) -> Tensor:
    if not count:  # frombuffer refuses an empty buffer.
        return torch.empty(0, dtype=precision)
    return torch.frombuffer(reader.read(precision.itemsize * count), dtype=precision, count=count)


def split_serialized(
    tensors: dict[str, Tensor], precision: torch.dtype, pieces: Iterable[bytes]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Split a serialized version by tensor. Yield each of `tensors` with its bits there, as flat int16."""
    reader = PieceReader(pieces)
    for tensor in tensors.values():
        yield tensor, _read_values(reader, tensor.numel(), precision).view(torch.int16)


def _distinct_tensors(model: PreTrainedModel, lora_weights: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the model's floating-point tensors other than `lora_weights`, in name order.

    A tied tensor appears once, under its first name. The names are those of the model without an adapter.
    """
    by_id: dict[int, tuple[str, Tensor]] = {}
    lora_ids = set(map(id, lora_weights))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and id(tensor) not in lora_ids:
            by_id.setdefault(id(tensor), (name.replace(".base_layer.", "."), tensor))
    return dict(sorted(by_id.values(), key=lambda named_tensor: named_tensor[0]))
