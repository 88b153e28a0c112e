"""A sweep's search space, which turns a trial's values into a model's settings and the inputs that it reads."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from raypath.errors import InputError, Problems
from raypath.fingerprint import fingerprint
from raypath.strict import suggest
from raypath.study.loading import StudyLike, load_study
from raypath.study.model_choice import BagTraining
from raypath.study.model_settings import ModelSettings
from raypath.study.tune_settings import Range

MAX_GRID_TRIALS = 10_000
Values = Mapping[str, Any]


class Space:
    """The settings that a sweep varies. Every listed value is checked at once, before any trial runs.

    Attributes:
        study: As the user wrote it.
        tune: Its `tune:` section.
        base: The model that is varied, completed.
        inputs: The study's inputs, and a variant such as `report.1` for each other combination of an input's values.
        plugin_code: The fingerprints of the plugins that any trial may use, which key the sweep's stored trials.
        whole_numbers: The keys whose ranges give integers.
        grid: Every trial's values, in a grid search.
    """

    def __init__(self, study: StudyLike, overrides: Sequence[str] = ()) -> None:
        self.study = load_study(study, overrides)
        if self.study.tune is None:
            raise InputError("The study has no `tune:` section. Add one, such as tune: {space: {lr: [1e-4, 1e-3]}}.")
        self.tune = self.study.tune
        entries = {}
        for entry in self.study.entries:
            completed = entry.completed(self.study.inputs)
            if completed.inputs:
                entries[completed.name] = entry
        # A stack has no settings of its own to vary.
        name = self.tune.model or min(entries, key=lambda name: entries[name].model == "stack")
        if name not in entries:
            raise InputError(f"tune.model: no model is called '{name}'. {suggest(name, list(entries))}")
        self._entry, self.base = entries[name], entries[name].completed(self.study.inputs)
        self.inputs = dict(self.study.inputs)
        self._variants: dict[str, str] = {}

        problems = Problems()
        plugins = set(self.base.plugins)
        for key, dimension in self.tune.space.items():
            if key.startswith("inputs.") and not any(key in self._keys_of(name) for name in self.base.inputs):
                problems.append(f"'{key}' is no setting of an input of {name}. Write inputs.<name>.<setting>.")
            elif key in ("inputs", "name", "select_by"):
                problems.append(f"'{key}' cannot vary. List models with different {key} under `models`.")
            elif not key.startswith("inputs."):
                listed = (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension
                for value, model in itertools.product(listed, self._model_choices()):
                    with problems.gathered():
                        plugins.update(self._model({**model, key: value}).plugins)
        for input_name in self.base.inputs:
            for values in self._combinations(self._keys_of(input_name)):
                with problems.gathered():
                    varied_study = load_study(study, [*overrides, *_as_overrides(values)])
                    self._add_variant(input_name, values, varied_study.inputs[input_name])
        if problems:
            raise InputError(
                *(f"tune.space: {problem.rpartition('models.0')[2].lstrip('.: ')}" for problem in problems)
            )
        self.plugin_code = sorted(fingerprint(plugin) for plugin in plugins if plugin and not plugin.is_built_in)
        self.whole_numbers = set(filter(self._is_whole_number, self.tune.space))
        self.grid = self._combinations(list(self.tune.space)) if self.tune.search == "grid" else None

    def settings(self, values: Values) -> ModelSettings:
        """The model that a trial's values describe."""
        return self._model(values).on({name: self.variant(name, values) for name in self.base.inputs})

    def variant(self, name: str, values: Values) -> str:
        """The name of an input as a trial's values shape it."""
        return self._variants[json.dumps([name, [values[key] for key in self._keys_of(name)]])]

    def _is_whole_number(self, key: str) -> bool:
        """Whether a range for this setting must give integers."""
        dimension = self.tune.space[key]
        if not isinstance(dimension, Range) or not (dimension.low.is_integer() and dimension.high.is_integer()):
            return False
        try:
            self._model({**self._model_choices()[0], key: dimension.low + 0.5})
        except InputError:
            return True
        return False

    def _model_choices(self) -> list[Values]:
        """Returns the values `{"model": name}` for each model in the space, or one empty set if `model` is fixed."""
        return self._combinations(["model"] if "model" in self.tune.space else [])

    def _model(self, values: Values) -> ModelSettings:
        """Returns the completed model with a trial's values, leaving out those that set inputs."""
        entry = self._entry.model_dump(mode="json", exclude_unset=True)
        if isinstance(entry.get("aggregator"), str) and any(key.startswith("aggregator.") for key in values):
            entry["aggregator"] = self.base.model_dump()["aggregator"]  # the other inputs keep theirs
        changes = {f"models.0.{key}": value for key, value in values.items() if not key.startswith("inputs.")}
        study = load_study(self.study, _as_overrides({"models": [entry]} | changes))
        model = study.models[0].completed(study.inputs)
        return model.model_copy(update={"select_by": self.tune.metric}) if isinstance(model, BagTraining) else model

    def _keys_of(self, name: str) -> list[str]:
        """Returns the space's keys that are settings of this input."""
        return [key for key in self.tune.space if key.rpartition(".")[0] == f"inputs.{name}"]

    def _combinations(self, keys: list[str]) -> list[Values]:
        """Returns every combination of the values that are listed for these keys."""
        dimensions = [self.tune.space[key] for key in keys]
        choices = [dimension for dimension in dimensions if not isinstance(dimension, Range)]
        combinations = list(itertools.islice(itertools.product(*choices), MAX_GRID_TRIALS + 1))
        if len(combinations) > MAX_GRID_TRIALS:
            raise InputError(
                f"tune.space has over {MAX_GRID_TRIALS:,} combinations. Use search: optuna, or list fewer values."
            )
        return [dict(zip(keys, values, strict=True)) for values in combinations]

    def _add_variant(self, name: str, values: Values, settings: Any) -> None:
        """Records an input's settings for these values, under a new name such as `report.1` unless they exist."""
        variant = name
        numbers = itertools.count(1)
        while self.inputs.setdefault(variant, settings).model_dump() != settings.model_dump():
            variant = f"{name}.{next(numbers)}"
        self._variants[json.dumps([name, list(values.values())])] = variant


def _as_overrides(values: Values) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
