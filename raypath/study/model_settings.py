"""The settings of each model."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from raypath.strict import Strict, suggest
from raypath.study.fields import Name, Texts

Kinds = Mapping[str, str]  # each input's kind, by its name
Rate = Annotated[float, Field(ge=0, lt=1)]
Aggregator = Literal["mean_mil", "max_mil", "abmil", "acmil", "transmil", "dsmil", "clam"]
Selection = Literal["f1", "auc", "accuracy", "balanced_accuracy", "loss"]


class ModelChoice(Strict):
    """What every entry of `models` has."""

    kinds: ClassVar[tuple[str, ...]] = ("slide", "report", "table", "features")

    model: str
    name: Name | Literal[""] = ""
    inputs: Texts = ()

    def completed(self, kinds: Kinds) -> Self:
        """The entry with everything filled in that depends on the study's inputs."""
        usable = [name for name, kind in kinds.items() if kind in self.kinds]
        _require_inputs(self.inputs, kinds)
        if not usable or set(self.inputs) - set(usable):
            raise ValueError(f"models: {self.model} takes inputs of kind {' or '.join(self.kinds)}. Give it one.")
        inputs = tuple(name for name in usable if name in self.inputs or not self.inputs)
        name = self.name or "-".join(
            [self.model, *self._variant(inputs), *(inputs if len(inputs) < len(usable) else ())]
        )
        return self.model_copy(update={"name": name, "inputs": inputs})

    def on(self, inputs: Mapping[str, str]) -> "ModelSettings":
        """A completed entry on only these of its inputs, each under the name that it maps to."""
        return self.model_copy(update={"inputs": tuple(inputs[name] for name in self.inputs if name in inputs)})  # type: ignore[return-value]

    def _variant(self, inputs: tuple[str, ...]) -> list[str]:
        return []


class NetworkSettings(ModelChoice):
    """A network over bags, and how it is trained. The defaults here are MPath-Net's."""

    model: Literal["mpath_net", Aggregator]
    aggregator: dict[str, Literal[Aggregator, "projection"]] | Literal[Aggregator, "projection"] | None = None
    fusion: Literal["concat", "gated", "tensor", "cross_attention"] = "concat"
    dropout: Rate | None = None
    input_dropout: Rate = 0.1
    standardize: bool = True
    finetune_tiles: int = Field(0, ge=0)
    _slides: tuple[str, ...] = ()
    epochs: int = Field(50, ge=1)
    patience: int = Field(10, ge=1)
    min_steps: int = Field(600, ge=0)
    select_by: Selection = "f1"
    batch_size: int | None = Field(None, ge=1)
    optimizer: Literal["adam", "adamw", "lookahead_radam"] = "adam"
    lr: float = Field(1e-4, gt=0)
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    weight_decay: float = Field(0, ge=0)
    schedule: Literal["constant", "cosine"] = "constant"

    def completed(self, kinds: Kinds) -> Self:
        done = super().completed(kinds)
        if isinstance(self.aggregator, dict):
            _require_inputs(tuple(self.aggregator), kinds)
        usual = _TRAINING.get(self.model, {"optimizer": "adamw", "weight_decay": 1e-5})
        update = {key: value for key, value in usual.items() if key not in self.model_fields_set}
        update["aggregator"] = self._aggregators({name: kinds[name] for name in done.inputs})
        done = done.model_copy(update=update)
        done._slides = tuple(name for name in done.inputs if kinds[name] == "slide")
        if self.finetune_tiles and not done._slides:
            raise ValueError(f"models: finetune_tiles needs an input of kind slide, and {done.name} has none.")
        return done.on({name: name for name in done.inputs})

    def on(self, inputs: Mapping[str, str]) -> Self:
        aggregators = {inputs[name]: self.aggregator_of(name) for name in self.inputs if name in inputs}
        update: dict[str, Any] = {"inputs": tuple(aggregators), "aggregator": aggregators}
        slides = tuple(inputs[name] for name in self._slides if name in inputs)
        # Settings that no longer matter are reset, so that equal models are known to be equal.
        update |= {"fusion": "concat", "input_dropout": 0.0} if len(aggregators) == 1 else {}
        narrowed = self.model_copy(update=update | ({} if slides else {"finetune_tiles": 0}))
        narrowed._slides = slides
        return narrowed

    def aggregator_of(self, name: str) -> str:
        """An input's aggregator, in a completed entry."""
        assert isinstance(self.aggregator, dict)
        return self.aggregator[name]

    def _aggregators(self, kinds: Kinds) -> dict[str, str]:
        large = [name for name, kind in kinds.items() if kind in ("slide", "features")]
        chosen: dict[str, str] = dict.fromkeys(kinds, self.model)
        if self.model == "mpath_net":
            chosen = dict.fromkeys(kinds, "projection") | dict.fromkeys(large, "dsmil")
        if isinstance(self.aggregator, str):
            return chosen | dict.fromkeys(large if large and self.model == "mpath_net" else kinds, self.aggregator)
        return chosen | {name: own for name, own in (self.aggregator or {}).items() if name in kinds}

    def _variant(self, inputs: tuple[str, ...]) -> list[str]:
        aggregator = [self.aggregator] if isinstance(self.aggregator, str) else []
        return aggregator + [self.fusion] * (self.fusion != "concat" and len(inputs) > 1)


_TRAINING: dict[str, dict[str, Any]] = {
    "mpath_net": {},
    # A mean dilutes a rare instance's gradient, and at the others' rate 50 epochs are too few.
    "mean_mil": {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 1e-5},
    "dsmil": {"betas": (0.5, 0.9), "weight_decay": 1e-3, "schedule": "cosine"},
    "transmil": {"optimizer": "lookahead_radam", "lr": 2e-4, "weight_decay": 1e-5},
}


class LogisticSettings(ModelChoice):
    """Logistic regression on each bag's mean."""

    model: Literal["logistic"]
    c: float | None = Field(None, gt=0)


class TfidfSettings(ModelChoice):
    """Logistic regression on the words and word pairs of reports."""

    kinds = ("report",)

    model: Literal["tfidf"]
    c: float | None = Field(None, gt=0)


class EnsembleSettings(ModelChoice):
    """Other models' probabilities, averaged. Without `members`, each input gets its plain baseline."""

    model: Literal["ensemble"]
    members: tuple["ModelSettings", ...] = ()
    rule: Literal["geometric", "mean"] = "geometric"

    def completed(self, kinds: Kinds) -> Self:
        done = super().completed(kinds)
        own = {name: kinds[name] for name in done.inputs}
        plain = [
            TfidfSettings(model="tfidf", inputs=(name,))
            if kind == "report"
            else LogisticSettings(model="logistic", inputs=(name,))
            for name, kind in own.items()
        ]
        members = tuple(member.completed(own) for member in self.members or plain)
        if not all(member.inputs for member in members):
            raise ValueError("models: a control cannot be a member of an ensemble. Remove it from `members`.")
        inputs = tuple(name for name in own if any(name in member.inputs for member in members))
        return done.model_copy(update={"members": members, "inputs": inputs})

    def on(self, inputs: Mapping[str, str]) -> "ModelSettings":
        members = tuple(member.on(inputs) for member in self.members if set(member.inputs) & set(inputs))
        return members[0] if len(members) == 1 else super().on(inputs).model_copy(update={"members": members})


class ControlSettings(ModelChoice):
    """A baseline that reads no input."""

    model: Literal["majority", "site_only"]
    inputs: Texts = Field((), max_length=0)

    def completed(self, kinds: Kinds) -> Self:
        return self.model_copy(update={"name": self.name or self.model})


def _require_inputs(names: tuple[str, ...], kinds: Kinds) -> None:
    for name in names:
        if name not in kinds:
            raise ValueError(f"models: there is no input '{name}'. {suggest(name, list(kinds))}")


def _spelled_out(entry: Any) -> Any:
    return {"model": entry} if isinstance(entry, str) else entry


ModelSettings = Annotated[
    NetworkSettings | LogisticSettings | TfidfSettings | EnsembleSettings | ControlSettings,
    Field(discriminator="model"),
    BeforeValidator(_spelled_out),
]
EnsembleSettings.model_rebuild()
