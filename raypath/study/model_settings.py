"""The settings of each model."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from raypath.strict import Strict
from raypath.study.fields import Name, Texts


class ModelChoice(Strict):
    """What every entry of `models` has. A loaded study has `name` and `inputs` filled in."""

    kinds: ClassVar[tuple[str, ...]] = ("slide", "report", "table", "features")

    model: str
    name: Name = ""
    inputs: Texts = ()


class NetworkSettings(ModelChoice):
    """A network over bags, and how it is trained."""

    model: Literal["mpath_net"]
    epochs: int = Field(50, ge=1)
    patience: int = Field(10, ge=1)
    batch_size: int | None = Field(None, ge=1)
    lr: float = Field(1e-4, gt=0)
    weight_decay: float = Field(0, ge=0)
    dropout: float = Field(0.2, ge=0, lt=1)
    input_dropout: float = Field(0.1, ge=0, lt=1)
    standardize: bool = True


class LogisticSettings(ModelChoice):
    """Logistic regression on each bag's mean."""

    model: Literal["logistic"]
    c: float | None = Field(None, gt=0)


class TfidfSettings(ModelChoice):
    """Logistic regression on the words and word pairs of reports."""

    kinds = ("report",)

    model: Literal["tfidf"]
    c: float | None = Field(None, gt=0)


def _spelled_out(entry: Any) -> Any:
    return {"model": entry} if isinstance(entry, str) else entry


ModelSettings = Annotated[
    NetworkSettings | LogisticSettings | TfidfSettings, Field(discriminator="model"), BeforeValidator(_spelled_out)
]
