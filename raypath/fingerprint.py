"""A digest of a plugin's code, so that what was cached under one definition is not reused under another.

It is taken from the objects in memory, because a notebook's classes have no source file. It follows the helpers and
constants that the code names, and knows installed libraries by name only.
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
    """A key that is the same in every process for the same code, wherever in a file or notebook that stands."""
    walk = _Walk(plugin.package)
    walk.add([plugin.version, plugin.load()])
    return walk.digest.hexdigest()[:16]


class _Walk:
    """Adds an object, and all that it refers to, to a digest."""

    def __init__(self, package: str) -> None:
        self.digest = hashlib.sha256()
        self._package = package
        # Objects are kept, so that no other can get the same id.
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
        """What an object consists of."""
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
            return [Path(file).read_bytes()] if file and self._is_users(value.__name__) else [value.__name__]
        if get_origin(value):
            return [get_origin(value), *get_args(value)]
        if isinstance(value, type | FunctionType) and not self._is_users(value.__module__):
            return [value.__module__, value.__qualname__]
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if self._is_users(type(value).__module__) and hasattr(value, "__dict__"):
            return [type(value), vars(value)]
        return _instance_parts(value)

    def _is_users(self, module: str | None) -> bool:
        """Whether a module is the plugin's own, or other code that is not installed and so may be edited."""
        package = (module or "").partition(".")[0]
        if package in (self._package, "__main__"):
            return True
        file = getattr(sys.modules.get(package), "__file__", None)
        return package != "raypath" and file is not None and not file.startswith(_LIBRARY_FOLDERS)


def _class_parts(cls: type) -> list[Any]:
    """Its bases, methods and constants, less what Python, abc and pydantic keep in a class."""
    parts: list[Any] = [vars(cls).get("__orig_bases__", cls.__bases__)]
    for name, member in sorted(vars(cls).items()):
        is_bookkeeping = name.startswith(("__", "_abc_")) and not isinstance(member, FunctionType)
        if not is_bookkeeping:
            parts.append((name, member))
    return parts


def _function_parts(function: FunctionType) -> list[Any]:
    """Its code and defaults, and the variables outside it that it reads."""
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    parts += [function.__globals__[name] for name in _globals_of(function.__code__) if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            parts.append(cell.cell_contents)
    return parts


def _globals_of(code: CodeType) -> Iterator[str]:
    """The names of the global variables that code reads, in its inner functions too."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)


def _instance_parts(value: Any) -> list[Any]:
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
    # If this shows an address, the key differs in every run, and nothing stale is reused.
    return [type(value), repr(value)]


def _array_parts(array: Any) -> list[Any]:
    """The shape and a digest of the values of a NumPy array, a tensor or a table."""
    import numpy as np

    values = np.asarray(array.detach().cpu().double() if hasattr(array, "detach") else array)
    content = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return [values.shape, hashlib.sha256(content).hexdigest()]
