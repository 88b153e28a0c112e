"""What the settings of all models share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from raypath.strict import Strict, suggest
from raypath.study.fields import Name, Texts
from raypath.study.input_settings import InputSettings

Inputs = Mapping[str, InputSettings]
Rate = Annotated[float, Field(ge=0, lt=1)]


class ModelChoice(Strict):
    """What every entry of `models` has."""

    kinds: ClassVar[tuple[str, ...]] = ("slide", "report", "table", "features")

    model: str
    name: Name | Literal[""] = ""
    inputs: Texts = ()

    @property
    def backbones(self) -> tuple[str, ...]:
        """The pretrained networks that it starts from."""
        return ()

    def completed(self, inputs: Inputs) -> Self:
        """The entry with everything filled in that depends on the study's inputs."""
        usable = [name for name, own in inputs.items() if own.kind in self.kinds]
        require_inputs(self.inputs, inputs)
        if not usable or set(self.inputs) - set(usable):
            raise ValueError(f"models: {self.model} takes inputs of kind {' or '.join(self.kinds)}. Give it one.")
        taken = tuple(name for name in usable if name in self.inputs or not self.inputs)
        name = self.name or "-".join([self.model, *self._variant(taken), *(taken if len(taken) < len(usable) else ())])
        return self.model_copy(update={"name": name, "inputs": taken})

    def meanings(self, inputs: Inputs) -> list[Self]:
        """Every completed model that the entry stands for in a comparison."""
        return [self.completed(inputs)]

    def on(self, inputs: Mapping[str, str]) -> Any:
        """A completed entry on only these of its inputs, each under the name that it maps to."""
        return self.model_copy(update={"inputs": tuple(inputs[name] for name in self.inputs if name in inputs)})

    def single_forms(self) -> dict[str, Any]:
        """A completed entry on each one of the things that it fuses, by that thing's name."""
        fused = self.inputs if len(self.inputs) > 1 else ()
        return {name: self.on({name: name}).renamed(f"{self.name}-{name}") for name in fused}

    def renamed(self, name: str) -> Self:
        return self.model_copy(update={"name": name})

    def _variant(self, inputs: tuple[str, ...]) -> list[str]:
        return []


class Training(ModelChoice):
    """How a network is trained. The schedule ends at `final_lr_share` of `lr`."""

    final_lr_share: ClassVar[float] = 0.05

    epochs: int = Field(50, ge=1)
    batch_size: int | None = Field(None, ge=1)
    optimizer: Literal["adam", "adamw", "lookahead_radam"] = "adam"
    lr: float = Field(1e-4, gt=0)
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    weight_decay: float = Field(0, ge=0)
    schedule: Literal["constant", "cosine"] = "constant"


def require_inputs(names: tuple[str, ...], inputs: Inputs) -> None:
    """Raises a ValueError for a name that is not an input's."""
    for name in names:
        if name not in inputs:
            raise ValueError(f"models: there is no input '{name}'. {suggest(name, list(inputs))}")
