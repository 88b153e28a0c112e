"""The settings of the classical learners. Inner cross-validation chooses those that are left unset."""

from typing import Any, Literal

from pydantic import Field

from raypath.study.model_choice import ModelChoice


class ClassicalChoice(ModelChoice):
    """A learner on each bag's mean."""

    def given(self) -> dict[str, Any]:
        """The learner's own settings that have a value."""
        return self.model_dump(exclude=set(ModelChoice.model_fields), exclude_none=True)


class LogisticSettings(ClassicalChoice):
    """Logistic regression."""

    model: Literal["logistic"]
    c: float | None = Field(None, gt=0)


class KnnSettings(ClassicalChoice):
    """Nearest neighbours."""

    model: Literal["knn"]
    neighbours: int | None = Field(None, ge=1)

    @property
    def holds_rows(self) -> bool:
        return True


class SvmSettings(ClassicalChoice):
    """A support vector machine with a Gaussian kernel."""

    model: Literal["svm"]
    c: float | None = Field(None, gt=0)
    gamma: float | None = Field(None, gt=0)

    @property
    def holds_rows(self) -> bool:
        return True


class ForestSettings(ClassicalChoice):
    """A random forest."""

    model: Literal["random_forest"]
    trees: int = Field(500, ge=1, le=100_000)
    min_leaf: int | None = Field(None, ge=1)


class BoostingSettings(ClassicalChoice):
    """Gradient-boosted trees."""

    model: Literal["xgboost"]
    trees: int = Field(300, ge=1, le=100_000)
    depth: int | None = Field(None, ge=1, le=30)
    rate: float = Field(0.05, gt=0, le=1)


ClassicalSettings = LogisticSettings | KnnSettings | SvmSettings | ForestSettings | BoostingSettings
