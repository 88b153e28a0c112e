"""Lets MLflow load the models that were registered in format 1.

Each stores a script, which imports a few names from modules that have since moved.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# What the script imports, and where that is now.
_MOVED = {
    "raypath.inputs.spread:InProcess": "raypath.inputs.executor:InProcess",
    "raypath.models.bundle:load_model": "raypath.models.saving.saved_model:load_model",
    "raypath.pipeline.answers:answer": "raypath.experiment.inference:answer",
    "raypath.pipeline.new_cohort:read_new_cohort": "raypath.experiment.new_cohort:read_new_cohort",
    "raypath.study.tables:parquet_table": "raypath.tables.table:parquet_table",
}


class _MovedModule(ModuleType):
    """Stands in for a module that has moved, and imports nothing until its one name is asked for."""

    def __getattr__(self, name: str) -> Any:
        new_address = _MOVED.get(f"{self.__name__}:{name}")
        if new_address is None:
            raise AttributeError(name)
        return resolve_name(new_address)


def add_moved_modules() -> None:
    """Makes the script's imports work."""
    for old_address in _MOVED:
        module_name = old_address.partition(":")[0]
        sys.modules[module_name] = _MovedModule(module_name)
