"""References to the owner's functions and classes, which a child process can load."""

import inspect
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from ..config.helper_modules import pin_helpers
from ..config.import_ref import ImportRef
from ..errors import NodeError, describe_error


@dataclass(frozen=True)
class CodeRef:
    """A function or class for a child process to load, with the options to call it with."""

    use: str
    """Its name as the config gives it, such as "rewards.py:correct"."""
    code: ImportRef | bytes
    """Where to import it from, or its pickle if it was passed as a Python object."""
    options: dict[str, Any]

    def load(self) -> Callable[..., Any]:
        """Load the function or class. Call this in the child process."""
        if not isinstance(self.code, bytes):
            pin_helpers(self.code.helpers)
            return self.code.load()
        try:
            return pickle.loads(self.code)
        except Exception as error:
            raise NodeError(
                f"{self.use} cannot be rebuilt in a process of its own ({describe_error(error)}). "
                'Put it in a file, and name it as "FILE.py:NAME".'
            ) from None


def accepted_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that a function names, or all of them if it has `**kwargs`."""
    parameters = inspect.signature(function).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if has_kwargs or name in parameters}


def pickle_function(use: str, function: Any) -> bytes:
    """Pickle a function or class for a child process.

    The user's own code is pickled by value, since their module may be edited, or have no name to import.
    """
    import cloudpickle

    if not callable(function):
        raise NodeError(f"{use} is {type(function).__name__}, not a function.")
    inner = function.func if isinstance(function, partial) else function
    module = sys.modules.get(getattr(inner, "__module__", None) or "")
    if (
        module
        and _is_user_module(module)
        and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ):
        cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(function)
        except Exception:
            pass  # It may use a client or a lock of its module. Pickle it by name, for the child to import.
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise NodeError(
            f"{use} cannot be sent to a process of its own ({describe_error(error)}). "
            'Make what it uses inside it, or put it in a file and name it as "FILE.py:NAME".'
        ) from None


def _is_user_module(module: ModuleType) -> bool:
    """Return whether a module has a file outside the standard library and the installed packages."""
    library_folders = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    file = getattr(module, "__file__", None)
    return bool(file and not file.startswith(library_folders))
