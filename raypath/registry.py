"""Aggregators, fusions, models, encoders and input kinds, by the names that studies give them.

A name comes from one of three places, and what it stands for is imported only when it is needed:

- A built-in has a `@register_<kind>("name")` line in raypath's own source. That is read as text, so that checking a
  study does not import torch.
- An installed package has an entry point in the group `raypath.<kind>s`.
- A script or notebook runs the decorator.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata, resources
from importlib.resources.abc import Traversable
from pkgutil import resolve_name
from typing import Any, TypeVar

from raypath.errors import InputError, reason_for
from raypath.strict import suggest

Registered = TypeVar("Registered")

_DECORATED = re.compile(r"\n@register_(\w+)\(([^)]*)\)\n(?:class|def) (\w+)")
_PRESET_TABLES = ("raypath.encoders.presets:IMAGE_ENCODERS", "raypath.encoders.presets:TEXT_ENCODERS")
_VALID_NAME = re.compile(r"\w[\w.-]*")


class PluginError(InputError, ValueError):
    """A name is unknown, taken twice or cannot be loaded. As a ValueError, it is listed among a study's problems."""


@dataclass(frozen=True)
class Plugin:
    """One registered name.

    Attributes:
        kind: Such as `aggregator`.
        name: As a study writes it.
        module: Where it is defined.
        load: Returns the class or other object, importing it if need be.
        distribution: The installed package whose entry point it is, if it is one.
        version: That package's version.
    """

    kind: str
    name: str
    module: str
    load: Callable[[], Any]
    distribution: str = ""
    version: str = ""

    @property
    def package(self) -> str:
        """The top-level package of its module."""
        return self.module.partition(".")[0]

    @property
    def is_built_in(self) -> bool:
        return self.package == "raypath"

    def __str__(self) -> str:
        if self.is_built_in:
            return f"the built-in {self.kind} '{self.name}'"
        origin = f"the package {self.distribution}" if self.distribution else f"the module {self.module}"
        return f"the {self.kind} '{self.name}' of {origin}"


# What decorators outside raypath have registered in this process, by namespace and name.
_decorated: dict[tuple[str, str], Plugin] = {}


@dataclass(frozen=True)
class Registry:
    """The names of one kind of plugin. `registry[name]` loads one; `in` and iteration import nothing.

    Attributes:
        kind: Such as `aggregator`.
        base_class: As `module:name`, the class that every plugin of this kind must derive from, if there is one.
    """

    kind: str
    base_class: str = ""

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({plugin.name for plugin in _plugins(self.kind) if plugin.kind == self.kind}))

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def __getitem__(self, name: str) -> Any:
        plugin = self._require(name)
        if plugin.is_built_in:
            return plugin.load()
        try:
            loaded = plugin.load()
        except Exception as error:  # Importing third-party code can raise anything.
            raise PluginError(f"{plugin} cannot be loaded ({reason_for(error)}). Mend or reinstall it.") from error
        if self.base_class and not (isinstance(loaded, type) and issubclass(loaded, resolve_name(self.base_class))):
            raise PluginError(f"{plugin} is not a subclass of {self.base_class.replace(':', '.')}. Make it one.")
        return loaded

    def find(self, name: str) -> Plugin | None:
        """Returns the plugin of this kind with this name, or None. Raises a PluginError if two plugins have it."""
        holders = _holders(self.kind, name)
        if len(holders) > 1:
            raise PluginError(f"{holders[1]} has the same name as {holders[0]}. Rename it, or uninstall its package.")
        if holders and (holders[0].kind, holders[0].name) == (self.kind, name):
            return holders[0]
        return None

    def built_in_names(self) -> list[str]:
        """Returns the names of the built-ins, in the order of their definitions."""
        return [plugin.name for plugin in _plugins(self.kind) if plugin.kind == self.kind and plugin.is_built_in]

    def check(self, name: str) -> None:
        """Raises a PluginError unless the name can be used. A built-in is not imported for that."""
        if not self._require(name).is_built_in:
            self[name]  # loading it raises if it is broken

    def register(self, *names: str) -> Callable[[Registered], Registered]:
        """Returns a decorator that registers its target under these names. A rerun replaces the definition."""
        if not names or not all(isinstance(name, str) and _VALID_NAME.fullmatch(name) for name in names):
            raise PluginError(f"Write @register_{self.kind}(\"name\"), with letters, digits, '_', '-' and '.' only.")
        caller: Any = inspect.currentframe()
        module = caller.f_back.f_globals.get("__name__", "__main__")

        def decorate(value: Registered) -> Registered:
            for name in names:
                _define(Plugin(self.kind, name, module, lambda: value))
            return value

        return decorate

    def _require(self, name: str) -> Plugin:
        plugin = self.find(name)
        if plugin is None:
            raise PluginError(f"unknown {self.kind} '{name}'. {suggest(name, list(self))}")
        return plugin


AGGREGATORS = Registry("aggregator", "raypath.models.aggregators.base:Aggregator")
FUSIONS = Registry("fusion", "raypath.models.fusion.fusions:Fusion")
MODELS = Registry("model")
ENCODERS = Registry("encoder")
INPUTS = Registry("input")
REGISTRIES = {registry.kind: registry for registry in (AGGREGATORS, FUSIONS, MODELS, ENCODERS, INPUTS)}

register_aggregator = AGGREGATORS.register
register_fusion = FUSIONS.register
register_model = MODELS.register
register_encoder = ENCODERS.register
register_input = INPUTS.register


def decorated_plugins() -> list[Plugin]:
    """Returns the plugins that scripts and notebooks registered here, which another process cannot find by itself."""
    return list(_decorated.values())


def adopt(plugins: Iterable[Plugin]) -> None:
    """Registers these plugins in place of any earlier definitions, as a worker does with its driver's."""
    for plugin in plugins:
        _decorated[_namespace(plugin.kind), plugin.name] = plugin


def _define(plugin: Plugin) -> None:
    """Records a plugin whose decorator has just run. Raises a PluginError if another package has its name."""
    if plugin.is_built_in:
        return  # it is found in the source
    for holder in _holders(plugin.kind, plugin.name):
        if holder.package != plugin.package:
            raise PluginError(f"The name '{plugin.name}' is taken by {holder}. Choose another.")
        if holder.distribution:
            return  # a package may decorate what it also has an entry point for
    adopt([plugin])


def _namespace(kind: str) -> str:
    """Returns a kind's namespace. An aggregator's name is also a model's, so those two kinds share one."""
    return "model" if kind == "aggregator" else kind


def _holders(kind: str, name: str) -> list[Plugin]:
    """Returns all plugins with this name. A built-in matches in any letter case, as encoder presets do."""
    return [
        plugin
        for plugin in _plugins(kind)
        if plugin.name == name or (plugin.name == name.lower() and plugin.is_built_in)
    ]


def _plugins(kind: str) -> list[Plugin]:
    """Returns all the plugins in a kind's namespace."""
    built_in = _encoder_presets() + _built_ins() if kind == "encoder" else _built_ins()
    everything = [*built_in, *_installed(tuple(sys.path)), *_decorated.values()]
    return [plugin for plugin in everything if _namespace(plugin.kind) == _namespace(kind)]


@cache
def _built_ins() -> list[Plugin]:
    """Finds the built-ins by searching raypath's source for decorators, without importing it."""
    plugins = []
    for module, source in _sources(resources.files("raypath"), "raypath"):
        for kind, quoted_names, attribute in _DECORATED.findall(source):
            load = partial(resolve_name, f"{module}:{attribute}")
            plugins += [Plugin(kind, name, module, load) for name in re.findall(r'"(.+?)"', quoted_names)]
    return plugins


def _sources(folder: Traversable, package: str) -> Iterator[tuple[str, str]]:
    """Yields the name and text of each module below a folder, which in a registered MLflow model is in a zip file."""
    for entry in folder.iterdir():
        if entry.name.endswith(".py") and entry.name[:-3].isidentifier():
            yield f"{package}.{entry.name[:-3]}", entry.read_text("utf-8")
        elif entry.name.isidentifier() and entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry, f"{package}.{entry.name}")


@cache
def _encoder_presets() -> list[Plugin]:
    """Returns the built-in encoders, which are rows of tables and not decorated classes."""
    plugins = []
    for address in _PRESET_TABLES:
        table = resolve_name(address)
        module = address.partition(":")[0]
        plugins += [Plugin("encoder", name, module, partial(table.get, name)) for name in table]
    return plugins


@cache
def _installed(search_path: tuple[str, ...]) -> list[Plugin]:
    """Reads the entry points of installed packages. `search_path` keys the cache, so a new `sys.path` rereads them."""
    plugins = []
    entry_points = metadata.entry_points()
    for kind in REGISTRIES:
        for entry in entry_points.select(group=f"raypath.{kind}s"):
            assert entry.dist is not None
            module = entry.value.partition(":")[0].strip()
            plugins.append(Plugin(kind, entry.name, module, entry.load, entry.dist.name, entry.dist.version))
    return plugins
