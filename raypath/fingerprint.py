"""Hashes a plugin's code, so that what was cached under one definition is not reused under another.

The hash is taken from the objects in memory, because a notebook's classes have no source file. It covers the helpers
and constants that the code refers to, but only the names of what comes from installed libraries.
"""

import dis
import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, get_args, get_origin

from raypath.registry import Plugin

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def fingerprint(plugin: Plugin) -> str:
    """Returns a hash of a plugin's code, which is the same in every process and wherever in a file the code stands."""
    hasher = _ObjectHasher(plugin.package)
    hasher.add([plugin.version, plugin.load()])
    return hasher.digest.hexdigest()[:16]


class _ObjectHasher:
    """Adds an object, and all that it refers to, to a digest."""

    def __init__(self, package: str) -> None:
        self.digest = hashlib.sha256()
        self._package = package
        # The objects are kept alive, so that their ids cannot be reused.
        self._seen: dict[int, Any] = {}

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            self.digest.update(f"{value!r},".encode())
            return
        if not isinstance(value, tuple | frozenset):  # equal constants may or may not be one object
            if id(value) in self._seen:
                self.add(("seen", getattr(value, "__qualname__", "")))
                return
            self._seen[id(value)] = value
        self.digest.update(b"(")
        for part in self._parts(value):
            self.add(part)
        self.digest.update(b")")

    def _parts(self, value: Any) -> list[Any]:
        """Returns the values that are hashed in place of an object."""
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, ModuleType):
            file = getattr(value, "__file__", None)
            if file and self._is_user_code(value.__name__):
                return [Path(file).read_bytes()]
            return [value.__name__]
        if get_origin(value):
            return [get_origin(value), *get_args(value)]
        if isinstance(value, type | FunctionType) and not self._is_user_code(value.__module__):
            return [value.__module__, value.__qualname__]
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if self._is_user_code(type(value).__module__) and hasattr(value, "__dict__"):
            return [type(value), vars(value)]
        return _instance_parts(value)

    def _is_user_code(self, module: str | None) -> bool:
        """Whether a module is in the plugin's package, or is other code that is not installed and so may be edited."""
        package = (module or "").partition(".")[0]
        if package in (self._package, "__main__"):
            return True
        file = getattr(sys.modules.get(package), "__file__", None)
        return package != "raypath" and file is not None and not file.startswith(_LIBRARY_FOLDERS)


def _class_parts(cls: type) -> list[Any]:
    """Returns a class's bases, methods and constants, without the bookkeeping of Python, abc and pydantic."""
    parts: list[Any] = [vars(cls).get("__orig_bases__", cls.__bases__)]
    for name, member in sorted(vars(cls).items()):
        is_bookkeeping = name.startswith(("__", "_abc_")) and not isinstance(member, FunctionType)
        if not is_bookkeeping:
            parts.append((name, member))
    return parts


def _function_parts(function: FunctionType) -> list[Any]:
    """Returns a function's code and defaults, and the global and enclosing variables that it reads."""
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    parts += [function.__globals__[name] for name in _global_names(function.__code__) if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            parts.append(cell.cell_contents)
    return parts


def _global_names(code: CodeType) -> Iterator[str]:
    """Yields the names of the global variables that code reads, in its inner functions too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _instance_parts(value: Any) -> list[Any]:
    """Returns the values that are hashed for an instance of a library's class, such as a property or an array."""
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if inspect.getattr_static(value, "__wrapped__", None) is not None:  # such as a staticmethod or a cached function
        return [value.__wrapped__]
    if hasattr(type(value), "__array__"):
        return _array_parts(value)
    if hasattr(type(value), "state_dict") or hasattr(type(value), "__dataclass_fields__"):
        return [type(value), getattr(value, "__dict__", None) or repr(value)]
    # If the repr shows a memory address, the key differs in every run, and nothing stale is reused.
    return [type(value), repr(value)]


def _array_parts(array: Any) -> list[Any]:
    """Returns the shape and a digest of the values of a NumPy array, a tensor or a table."""
    import numpy as np

    values = np.asarray(array.detach().cpu().double() if hasattr(array, "detach") else array)
    content = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return [values.shape, hashlib.sha256(content).hexdigest()]
