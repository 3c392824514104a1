"""An imitated GPU, for testing device code on a machine that has none.

`install()` registers the device "imitated" through torch's Python-backed PrivateUse1. That changes the
process for good, so call it only in a child process. Each storage on the card stands for one in CPU memory,
and each operator runs the CPU's kernel on CPU tensors over that memory, called host tensors here.

The card counts its memory, and refuses what CUDA or MPS would refuse. It does not count the memory that a
kernel uses only while it runs, and it has no fragmentation, streams, pinned memory or generator of its own.
"""

import functools
import threading
from contextlib import nullcontext
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.nn.attention import SDPBackend
from torch.utils import backend_registration

NAME = "imitated"
UNLIMITED_SIZE = 64 << 30
"""The size that a card without a capacity reports."""

aten = torch.ops.aten

_CPU = torch.device("cpu")
_CPU_KEYS = DispatchKeySet(DispatchKey.CPU)
_AUTOCAST_KEYS = DispatchKeySet(DispatchKey.AutocastPrivateUse1)


class Refusal(StrEnum):
    """What a real device would not allow."""

    MIXED_DEVICES = "mixed devices"
    NUMPY = "numpy"
    FLOAT64 = "float64"
    OVER_CAPACITY = "over capacity"
    SECOND_THREAD = "second thread"


class Violation(NamedTuple):
    kind: Refusal
    message: str


class ImitatedCard:
    """The card's settings, and its record of what it was asked to do."""

    def __init__(self, capacity):
        self.device = torch.device(NAME, 0)
        self.capacity = capacity
        """In bytes, or None for unlimited."""
        self.memory_fraction = None
        """The share of the card that `set_per_process_memory_fraction` has left to this process."""
        self.allows_threads = False
        """False imitates MPS, where only one thread may compute. True imitates CUDA."""
        self.allocated = 0
        self.peak = 0
        self.allocations = 0
        self.out_of_memory_errors = 0
        self.signatures = set()
        """Each distinct (operator, input shapes, input dtypes) computed, but for views and copies."""
        self.violations = []
        """Every refusal. An error that `fail_next` asked for is not one."""
        self._owner = None
        self._failures_due = 0
        self._allocations_before_failure = 0
        self._lock = threading.RLock()  # The garbage collector may free a storage while it is held.

    @property
    def size(self):
        return UNLIMITED_SIZE if self.capacity is None else self.capacity

    def reset_peak(self):
        self.peak = self.allocated

    def fail_next(self, count=1, after=0):
        """Let `after` more allocations through, and then fail the next `count`. Replaces an earlier call."""
        with self._lock:
            self._failures_due = count
            self._allocations_before_failure = after

    def _refuse(self, kind, error_type, message):
        self.violations.append(Violation(kind, message))
        raise error_type(message)

    def _check_thread(self, operator):
        thread = threading.current_thread()
        if self._owner is None:
            self._owner = thread
        if thread is not self._owner and not self.allows_threads:
            message = f"{operator} ran on thread {thread.name}, but {self._owner.name} owns the card"
            self._refuse(Refusal.SECOND_THREAD, RuntimeError, message)

    def _allocate(self, size):
        if not size:
            return
        with self._lock:
            if self._allocations_before_failure:
                self._allocations_before_failure -= 1
            elif self._failures_due:
                self._failures_due -= 1
                self.out_of_memory_errors += 1
                raise torch.OutOfMemoryError(self._out_of_memory_message(size))
            limit = self.capacity if self.memory_fraction is None else self.memory_fraction * self.size
            if limit is not None and self.allocated + size > limit:
                self.out_of_memory_errors += 1
                self._refuse(Refusal.OVER_CAPACITY, torch.OutOfMemoryError, self._out_of_memory_message(size))
            self.allocations += 1
            self.allocated += size
            self.peak = max(self.peak, self.allocated)

    def _free(self, size):
        with self._lock:
            self.allocated -= size

    def _out_of_memory_message(self, size):
        return f"{NAME} out of memory. Tried to allocate {size} bytes, with {self.allocated} in use."


_card = None
_libraries = []  # A library's kernels are removed when it is collected.


def install(capacity=None):
    """Register the card with torch, and return it. A second call only sets its capacity."""
    global _card
    if _card is None:
        backend_registration._setup_privateuseone_for_python_backend(NAME, _BackendModule())
        _card = ImitatedCard(capacity)
        _register_kernels()
        _register_autocast()
        _run_backward_on_calling_thread()
        _record_numpy_calls()
        _support_deepcopy()
        _support_printing()
    _card.capacity = capacity
    return _card


class _BackendModule(backend_registration._DummyBackendModule):
    """`torch.imitated`. Its base class has `is_available`, `device_count` and `current_device`."""

    def empty_cache(self):
        pass

    def synchronize(self, device=None):
        pass

    def recommended_max_memory(self):
        return _card.size

    def set_per_process_memory_fraction(self, fraction, device=None):
        _card.memory_fraction = fraction

    def device(self, device):
        return nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


# Memory


class _Allocation:
    """A host storage, which counts against the card for as long as a storage on the card refers to it."""

    def __init__(self, host_storage):
        self.card = _card
        self.host_storage = host_storage
        self.size = 0

    def __del__(self):
        self.card._free(self.size)

    def card_storage(self):
        """Count the host storage at its present size, and return a storage on the card over its memory."""
        size = self.host_storage.nbytes()
        self.card._allocate(size - self.size)
        self.size = size
        address = self.host_storage.data_ptr()
        storage = torch._C._construct_storage_from_data_pointer(address, self.card.device, size)
        storage.allocation = self  # torch keeps a storage's Python object for as long as the storage.
        return storage


def _as_host(tensor):
    """Return a CPU tensor over the memory of a tensor on the card."""
    storage = tensor.untyped_storage().allocation.host_storage
    host = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _lay_out(tensor, storage, host):
    """Make a tensor on the card a view of `storage`, with the shape and strides of `host`."""
    set_storage = aten.set_.source_Storage_storage_offset
    set_storage.redispatch(_CPU_KEYS, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


# Operators

_METADATA_OPERATORS = {"set_", "is_set_to"}
_COPIES = {"copy_", "_to_copy", "clone"}
_ALLOCATORS = {"empty", "empty_strided", "resize_"}
_INDEXERS = {"index", "index_put_", "_index_put_impl_"}

_WHOLE_OPERATORS = ("copy_", "_to_copy", "clone", "convolution", "convolution_backward", "_grouped_mm")
"""Their generic kernels would ask for operators that only a real backend has, or take several calls."""


class _Call:
    """One call of an operator: moves its arguments to the host, and its results to the card."""

    def __init__(self, operator):
        self.operator = operator
        self.operands = []
        """A (tensor on the card, its host tensor) for each argument that is on the card."""
        self.foreign = []
        """The tensors and generators among the arguments that are not on the card."""

    def to_host(self, value):
        if isinstance(value, Tensor):
            if value.device != _card.device:
                self.foreign.append(value)
                return value
            host = _as_host(value)
            self.operands.append((value, host))
            return host
        if type(value) in (list, tuple):
            if value and type(value[0]) is int:
                return value
            return [self.to_host(item) for item in value]
        if type(value) is torch.device and value.type == NAME:
            return _CPU
        if type(value) is torch.Generator:
            self.foreign.append(value)
        return value

    def to_card(self, value):
        if type(value) in (list, tuple):
            return type(value)([self.to_card(item) for item in value])
        if not isinstance(value, Tensor):
            return value
        if value.dtype in (torch.float64, torch.complex128):
            _card._refuse(Refusal.FLOAT64, TypeError, f"{self.operator}: the card does not support float64")
        host_storage = value.untyped_storage()
        for operand, host in self.operands:
            if value is host:
                return self._follow_resize(operand, host)
        aliased = [operand for operand, host in self.operands if host.untyped_storage() is host_storage]
        storage = aliased[0].untyped_storage() if aliased else _Allocation(host_storage).card_storage()
        return _lay_out(torch._C._acc.create_empty_tensor((0,), value.dtype), storage, value)

    @staticmethod
    def _follow_resize(operand, host):
        """Return an operand that was written in place, which `resize_` or `out=` may have resized."""
        if operand.shape == host.shape and operand.stride() == host.stride():
            return operand
        return _lay_out(operand, operand.untyped_storage().allocation.card_storage(), host)


class _Kernel:
    """The card's kernel for one operator."""

    def __init__(self, operator):
        self.operator = operator
        self.label = str(operator)
        self.name = operator._schema.name.partition("::")[2]
        self.touches_no_data = operator.is_view or self.name in _METADATA_OPERATORS
        self.has_signature = self.name not in _COPIES | _ALLOCATORS
        parameters = operator._schema.arguments
        self.writes_first_argument = bool(parameters) and parameters[0].is_write
        self.tensor_only_positions = []
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            self.tensor_only_positions = [
                position for position, parameter in enumerate(parameters) if str(parameter.type) == "Tensor"
            ]

    def __call__(self, *args, **kwargs):
        if self.touches_no_data:
            return self.operator.redispatch(_CPU_KEYS, *args, **kwargs)
        _card._check_thread(self.label)
        call = _Call(self.label)
        host_args = [call.to_host(value) for value in args]
        host_kwargs = {name: call.to_host(value) for name, value in kwargs.items()}
        if call.foreign and self.name not in _COPIES:
            self._check_devices(call.foreign, args, kwargs)
        self._wrap_numbers(host_args)
        result = self.operator(*host_args, **host_kwargs)
        if self.has_signature:
            shapes = tuple([tuple(operand.shape) for operand, _ in call.operands])
            dtypes = tuple([operand.dtype for operand, _ in call.operands])
            _card.signatures.add((self.label, shapes, dtypes))
        return result if self._leaves_card(args, kwargs) else call.to_card(result)

    def _leaves_card(self, args, kwargs):
        if self.name == "copy_":
            return args[0].device != _card.device
        return (kwargs.get("device") or _card.device).type != NAME

    def _check_devices(self, foreign, args, kwargs):
        """Refuse what is not on the card, but for CPU indices and 0-dim CPU tensors that are only read."""
        indices = args[1] if self.name in _INDEXERS else ()
        written = args[0] if self.writes_first_argument else kwargs.get("out")
        for value in foreign:
            is_cpu_input = isinstance(value, Tensor) and value.is_cpu and value is not written
            if not (is_cpu_input and (value.ndim == 0 or any(value is index for index in indices))):
                message = (
                    f"{self.label}: Expected all tensors to be on the same device, but found a "
                    f"{type(value).__name__} on {value.device} beside {_card.device}"
                )
                _card._refuse(Refusal.MIXED_DEVICES, RuntimeError, message)

    def _wrap_numbers(self, args):
        """Turn back into tensors the scalar operands that torch unwraps as it calls into Python."""
        for position in self.tensor_only_positions:
            if position < len(args) and isinstance(args[position], int | float):
                other = next(value for value in args if isinstance(value, Tensor))
                dtype = torch.result_type(other, args[position])
                args[position] = torch.tensor(args[position], dtype=dtype, device=_CPU)


_kernel_of = functools.cache(_Kernel)


def _run_kernel(operator, /, *args, **kwargs):
    return _kernel_of(operator)(*args, **kwargs)


def _run_named_kernel(name, /, *args, **kwargs):
    return _kernel_of(_operator_named(name))(*args, **kwargs)


@functools.cache
def _operator_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _aten_operators_with(*keys):
    """Return the names of the operators that have a kernel for every one of these dispatch keys."""
    names = set.intersection(*(set(torch._C._dispatch_get_registrations_for_dispatch_key(k)) for k in keys))
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _library(namespace):
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _register_kernels():
    _library("_").fallback(_run_kernel, "PrivateUse1")
    # A generic kernel takes precedence over the fallback, and may round otherwise than the CPU's own.
    names = set(_WHOLE_OPERATORS)
    for generic in ("ExplicitAutograd", "ExplicitAutogradNonFunctional", "ImplicitAutograd"):
        names |= _aten_operators_with("CPU", f"Composite{generic}")
    library = _library("aten")
    for name in names:
        library.impl(name, functools.partial(_run_named_kernel, name), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", _attention, key)
        library.impl("_has_compatible_shallow_copy_type", _may_assign_data, key)
    library.impl("histc", _histogram, "PrivateUse1")


def _may_assign_data(tensor, source):
    """Allow `tensor.data = source` between the CPU and the card, so that `Module.to` keeps weights tied."""
    is_subclass = [torch._C._dispatch_keys(value).has(DispatchKey.Python) for value in (tensor, source)]
    return not (tensor.is_meta or source.is_meta) and is_subclass[0] == is_subclass[1]


def _histogram(values, *args):
    """Take integers too, as CUDA does. transformers counts each expert's tokens with them."""
    floats = values if values.is_floating_point() else values.float()
    return _run_kernel(aten.histc.default, floats, *args).to(values.dtype)


def _attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """Use the CPU's fused kernel where the CPU would, but for grouped queries in float32, as on CUDA."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    is_grouped = enable_gqa and query.shape[-3] != key.shape[-3]
    needs_math = is_grouped and query.dtype == torch.float32
    needs_math |= attn_mask is not None and attn_mask.requires_grad
    host_args = _Call("attention").to_host([query, key, value, attn_mask, dropout_p, is_causal])
    cpu_choice = torch._fused_sdp_choice(*host_args, scale=scale, enable_gqa=enable_gqa)
    if needs_math or cpu_choice != SDPBackend.FLASH_ATTENTION.value:
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


# Autocast follows the CPU's rules, so that it gives the CPU's bits.

_LOWER_PRECISION = {
    *("linear", "matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "_addmm_activation", "linalg_vecdot"),
    *("conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("_convolution", "prelu", "scaled_dot_product_attention", "_native_multi_head_attention"),
}
_SELF_PROMOTING = {"cat", "stack"}

_cast_weights = threading.local()
"""Autocast keeps each trained weight's cast until its outermost block ends, which takes memory."""


def _register_autocast():
    _library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library = _library("aten")
    for name in _aten_operators_with("AutocastCPU"):
        if name not in _SELF_PROMOTING:
            library.impl(name, functools.partial(_run_autocast, name), "AutocastPrivateUse1")
    clear_cache = torch.clear_autocast_cache

    def clear_both_caches():
        vars(_cast_weights).clear()
        clear_cache()

    torch.clear_autocast_cache = clear_both_caches


def _run_autocast(name, /, *args, **kwargs):
    if name.partition(".")[0] in _LOWER_PRECISION:
        dtype = torch.get_autocast_dtype(NAME)
    elif name == "index_copy":
        dtype = torch.promote_types(args[0].dtype, args[3].dtype)
    else:
        dtype = torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        # The CPU's autocast converts its arguments from last to first, which orders the backward pass.
        cast_args = [_cast(value, dtype) for value in reversed(args)]
        return _operator_named(name)(*reversed(cast_args), **kwargs)


def _cast(value, dtype):
    if not (isinstance(value, Tensor) and value.device == _card.device and value.is_floating_point()):
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
    may_cache = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (is_weight and may_cache) or value._is_view() or value.dtype == dtype:
        return value.to(dtype)
    casts = vars(_cast_weights).setdefault("casts", {})
    if value not in casts:
        with torch.enable_grad():
            casts[value] = value.to(dtype)
    return casts[value]


# What torch does outside its dispatcher


def _run_backward_on_calling_thread():
    run_backward = torch.autograd._engine_run_backward

    def run_here(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            try:
                return run_backward(*args, **kwargs)
            except Exception:
                # A device's own thread would drop the tasks left in its queue, and the gradients that they
                # hold. The calling thread does so only in its next backward pass.
                with torch.inference_mode(False):
                    torch.zeros((), device=_CPU, requires_grad=True).backward()
                raise

    torch.autograd._engine_run_backward = run_here


def _record_numpy_calls():
    to_numpy = Tensor.numpy

    def numpy(tensor, *, force=False):
        if tensor.device == _card.device and not force:
            message = f"can't convert {_card.device} device type tensor to numpy. Use Tensor.cpu() first."
            _card._refuse(Refusal.NUMPY, TypeError, message)
        return to_numpy(tensor, force=force)

    Tensor.numpy = numpy


def _support_deepcopy():
    """Clone a storage through a tensor, since a backend written in Python has no allocator."""
    clone_storage = torch.UntypedStorage.clone

    def clone(storage):
        if storage.device != _card.device:
            return clone_storage(storage)
        return torch.empty(0, dtype=torch.uint8, device=_card.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.clone = clone


def _support_printing():
    """Format a tensor's values on the CPU, since torch does that in float64."""
    to_float64 = torch._tensor_str.tensor_totype
    torch._tensor_str.tensor_totype = lambda tensor: to_float64(tensor.cpu())
