"""A study's settings."""

import math
from collections import Counter
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from raypath.strict import Strict, suggest
from raypath.study.fields import Name, OutputPath, StudyPath, Text
from raypath.study.input_settings import InputSettings
from raypath.study.model_settings import ModelSettings

Share = Annotated[float, Field(ge=0, lt=1)]


class Split(Strict):
    """How patients are divided: into folds (the default), once by shares, or as a column says.

    `val` is the share of all patients that each fold takes from its training patients for validation.
    """

    folds: int | None = Field(None, ge=2)
    train: Share | None = None
    val: Share = 0.1
    test: Share | None = None
    column: Text | None = None

    @property
    def test_share(self) -> float | None:
        """The share of test patients in a single split."""
        if self.test is None and self.train is not None:
            return 1 - self.train - self.val
        return self.test

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(way is not None for way in (self.folds, self.test_share, self.column)) > 1:
            raise ValueError("give one of folds, shares (train, val, test) or column")
        if self.test_share is not None:
            train = 1 - self.val - self.test_share
            if min(train, self.test_share) < 1e-9 or (self.train is not None and not math.isclose(train, self.train)):
                raise ValueError(f"train, val ({self.val}) and test must add up to 1, with train and test above 0")
        return self


class Compute(Strict):
    """What to ask of the cluster. Unset, `cpus` and `gpus` are all that it has."""

    cpus: int | None = Field(None, ge=1)
    gpus: int | None = Field(None, ge=0)
    workers: int | None = Field(None, ge=1)
    data_parallel: bool = False
    cache_gb: float = Field(1, ge=0)


class Study(Strict):
    """Everything in a study file, with paths made absolute."""

    name: Name
    cohort: StudyPath
    patient: Text
    label: Text
    site: Text | None = None
    positive: Text | None = None
    output: OutputPath = Field("out", validate_default=True)
    inputs: dict[Name, InputSettings] = Field(min_length=1)
    models: tuple[ModelSettings, ...] = Field(("mpath_net", "logistic"), min_length=1, validate_default=True)
    split: Split = Split()
    seed: int = Field(0, ge=0, lt=2**32)
    max_lost: float = Field(0.02, ge=0, le=1)
    synthetic: bool = False
    compute: Compute = Compute()

    @property
    def lineup(self) -> tuple[ModelSettings, ...]:
        """The models to fit, named and with their inputs. A fused model brings its single-input forms."""
        asked = [self._completed(model) for model in self.models]
        lineup = []
        for model in asked:
            lineup.append(model)
            for name in model.inputs if len(model.inputs) > 1 else ():
                single = model.model_copy(update={"name": f"{model.name}-{name}", "inputs": (name,)})
                if not any(single == other.model_copy(update={"name": single.name}) for other in asked + lineup):
                    lineup.append(single)
        return tuple(lineup)

    def as_given(self) -> dict[str, Any]:
        """Plain values that load as this study from any folder."""
        return self.model_dump(mode="json", exclude_unset=True) | {"output": self.output}

    def _completed(self, model: ModelSettings) -> ModelSettings:
        usable = [name for name, settings in self.inputs.items() if settings.kind in model.kinds]
        for name in model.inputs:
            if name not in self.inputs:
                raise ValueError(f"models: there is no input '{name}'. {suggest(name, list(self.inputs))}")
        if not usable or set(model.inputs) - set(usable):
            raise ValueError(f"models: {model.model} takes inputs of kind {' or '.join(model.kinds)}. Give it one.")
        inputs = tuple(name for name in usable if name in model.inputs or not model.inputs)
        name = model.name or "-".join([model.model, *(inputs if len(inputs) < len(usable) else ())])
        return model.model_copy(update={"name": name, "inputs": inputs})

    @model_validator(mode="after")
    def _distinct_models(self) -> Self:
        name, count = Counter(model.name.lower() for model in self.lineup).most_common(1)[0]
        if count > 1:
            raise ValueError(f"models: two are called '{name}'. Give each its own name.")
        return self
