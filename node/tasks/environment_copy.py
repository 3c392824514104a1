"""Copying an episode's environment, in its final state, from its own process to that of the rewards."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from ..errors import NodeError, describe_error
from .code_ref import CodeRef

MAX_COPY_BYTES = 4 << 20
"""The most that is copied of one environment. The trainer holds a copy for each episode of a step."""


@dataclass(frozen=True)
class EnvironmentCopy:
    """What reward functions get of an episode that was played with one of TRL's environments."""

    prompt: Any
    """The task's prompt, with what `reset` added to it."""
    factory: CodeRef
    state: bytes
    """From `dump_environment`."""

    def rebuild(self) -> Any:
        """Return a new instance in the copied state. Its constructor does not run."""
        self.factory.load()  # The pickle may name the class by the module that this creates.
        try:
            state = pickle.loads(self.state)
            return state.rebuild() if isinstance(state, _Attributes) else state
        except Exception as error:
            raise NodeError(
                f"{self.factory.use} cannot be rebuilt in the rewards' process ({describe_error(error)}). "
                "Compute the reward in its get_reward"
            ) from None


class LazyEnvironments(Sequence[Any]):
    """A group's environments, which are rebuilt on first use. An episode that failed has None."""

    def __init__(self, copies: Sequence[EnvironmentCopy | None]) -> None:
        self._copies = copies

    @cached_property
    def _instances(self) -> list[Any]:
        return [None if copy is None else copy.rebuild() for copy in self._copies]

    def __len__(self) -> int:
        return len(self._copies)

    def __getitem__(self, index: Any) -> Any:
        return self._instances[index]


def dump_environment(environment: Any) -> bytes:
    """Pickle an environment. If that fails, leave out the attributes that are to blame, such as a client."""
    try:
        return _dump(environment, MAX_COPY_BYTES)
    except Exception:
        pass
    attributes: dict[str, bytes | _NotCopied] = {}
    room = MAX_COPY_BYTES
    for name, value in _attributes_of(environment).items():
        try:
            attributes[name] = data = _dump(value, room)
            room -= len(data)
        except Exception as error:
            attributes[name] = _NotCopied(f"{type(environment).__name__}.{name}", describe_error(error))
    return _dump(_Attributes(type(environment), attributes), 2 * MAX_COPY_BYTES)


def _attributes_of(environment: Any) -> dict[str, Any]:
    """Return an instance's own attributes, whether they are in its dictionary or in slots."""
    state: Any = object.__getstate__(environment)
    in_dictionary, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dictionary or {}) | (in_slots or {})


@dataclass(frozen=True)
class _Attributes:
    """An instance whose attributes were pickled one by one."""

    environment_class: type
    values: "dict[str, bytes | _NotCopied]"

    def rebuild(self) -> Any:
        instance = object.__new__(self.environment_class)
        for name, value in self.values.items():
            object.__setattr__(instance, name, pickle.loads(value) if isinstance(value, bytes) else value)
        return instance


class _NotCopied:
    """Stands for an attribute that was left out. Using it raises an error that says so."""

    def __init__(self, name: str, cause: str) -> None:
        self._description = (name, cause)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return _NotCopied, self._description

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        name, cause = self._description
        raise NodeError(
            f"it uses {name}, which cannot be copied to the rewards' process ({cause}). "
            "Keep what it needs in a plain attribute, or compute the reward in get_reward"
        )

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = _refuse
    __eq__ = __float__ = __int__ = __str__ = _refuse
    __hash__ = object.__hash__


class _BoundedBuffer(io.BytesIO):
    """A buffer that stops a pickler as soon as it has written too much."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise OverflowError(f"the environment takes over {MAX_COPY_BYTES >> 20} MiB with it")
        return super().write(data)


def _dump(value: Any, limit: int) -> bytes:
    import cloudpickle

    buffer = _BoundedBuffer(limit)
    cloudpickle.dump(value, buffer)
    return buffer.getvalue()
