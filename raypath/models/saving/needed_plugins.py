"""The plugins that a model needs, as its `model.json` records them."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from raypath.errors import InputError
from raypath.fingerprint import fingerprint
from raypath.registry import ENCODERS, INPUTS, REGISTRIES, Plugin
from raypath.study.model_choice import ModelChoice


class NeededPlugin(BaseModel, frozen=True):
    """A `Plugin` as text. It is found again by kind and name alone; `module` is only shown, and never imported.

    Attributes:
        code: Its fingerprint, which is part of a fit's key.
    """

    kind: str
    name: str
    module: str
    distribution: str
    version: str
    code: str

    @classmethod
    def of(cls, plugin: Plugin, code: str) -> "NeededPlugin":
        return cls(
            kind=plugin.kind,
            name=plugin.name,
            module=plugin.module,
            distribution=plugin.distribution,
            version=plugin.version,
            code=code,
        )

    @property
    def requirement(self) -> str:
        """What pip installs to get it, if it is a package's."""
        return f"{self.distribution}=={self.version}" if self.distribution else ""

    @property
    def remedy(self) -> str:
        """A sentence that says how to make the plugin available in a process that lacks it."""
        if self.distribution:
            return f"Install the package that has it: {self.requirement}."
        if self.module != "__main__":
            return f"Import the module {self.module}, which registers it, before loading the model."
        return (
            f'A script or notebook defined it with @raypath.register_{self.kind}("{self.name}"). Run that definition '
            "before loading the model, or install a package that has it as an entry point."
        )


def needed_plugins(
    settings: ModelChoice, recipes: Mapping[str, dict[str, Any]], backbones: Mapping[str, dict[str, Any]]
) -> tuple[NeededPlugin, ...]:
    """Returns the plugins that a model uses, without the built-in ones.

    An encoder that is only a description is saved whole instead.
    """
    named = [*settings.plugins, *(INPUTS.find(recipe["settings"]["kind"]) for recipe in recipes.values())]
    code = {plugin: fingerprint(plugin) for plugin in dict.fromkeys(named) if plugin and not plugin.is_built_in}
    encoders = [recipe["encoder"] for recipe in recipes.values() if "encoder" in recipe]
    for encoder in (*encoders, *backbones.values()):
        if encoder["layout"] == "module" and (plugin := ENCODERS.find(encoder["source"])):
            code[plugin] = dict(encoder["arguments"])["code"]  # taking it again could mean reading all its weights
    return tuple(NeededPlugin.of(plugin, code[plugin]) for plugin in code)


def require_plugins(saved: Iterable[Any], model: str) -> None:
    """Raises an InputError that names each of a saved model's plugins that this process lacks."""
    problems = []
    for plugin in map(NeededPlugin.model_validate, saved):
        registry = REGISTRIES.get(plugin.kind)
        if registry is None or plugin.name not in registry:
            problems.append(f"{model} needs the {plugin.kind} '{plugin.name}', which is missing. {plugin.remedy}")
        else:
            registry.check(plugin.name)
    if problems:
        raise InputError(*problems)
