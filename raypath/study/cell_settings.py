"""The settings of models that score single cells."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from raypath.registry import register_model
from raypath.study.fields import EncoderName
from raypath.study.input_choice import InputSettings, Modality
from raypath.study.input_settings import BOTH_MODALITIES
from raypath.study.model_choice import Inputs, ModelChoice, Training

Displacements = Annotated[
    tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(lambda given: [given] if isinstance(given, int) else given)
]
_ONE_MODALITY = ("single_stream", "two_stream")
_UNFUSED: dict[str, Any] = {"co_attention": "published", "attention_fusion": True}


class CellChoice(ModelChoice):
    """A model of one input's cells."""

    instances = ("cell",)

    def _cells(self, inputs: Inputs) -> InputSettings:
        """Returns the settings of the model's one input, or raises a ValueError if it has none or several."""
        return inputs[self.with_one_input(inputs).inputs[0]]


@register_model("mean_colour")
class MeanColourSettings(CellChoice):
    """Logistic regression on each cell's mean in every channel: what staining and exposure alone can tell."""

    model_class = "raypath.models.cell.mean_colour:MeanColour"

    def completed(self, inputs: Inputs) -> Self:
        self._cells(inputs)
        return super().completed(inputs)


@register_model("single_stream", "two_stream", "early_fusion", "late_fusion", "mmtm", "hccnn", "cafnet")
class CellSettings(CellChoice, Training):
    """A network over cell images, and how it is trained. The defaults are the published ones.

    `displaced_px` is the one displacement, among the experiment's `misalign_px`, that this model is given.
    """

    model_class = "raypath.models.cell.model:CellNetwork"
    final_lr_share: ClassVar[float] = 1e-7 / 8e-5

    modality: Modality | None = None
    backbone: EncoderName = "resnet50.tv_in1k"
    first_layer: Literal["fresh", "pretrained"] = "fresh"
    side: int = Field(224, ge=32, le=1024)
    co_attention: Literal["published", "conventional", "off"] = "published"
    attention_fusion: bool = True
    augmentation: Literal["published", "flips"] = "published"
    colour_jitter: bool = True
    mixup: float = Field(0.8, ge=0)
    retrain: bool = False
    misalign_px: Displacements = ()
    misalign_training: bool = True
    displaced_px: int = Field(0, ge=0)
    precision: Literal["auto", "fp32"] = "auto"
    compile: bool = False
    epochs: int = Field(30, ge=1)
    optimizer: Literal["adam", "adamw", "lookahead_radam"] = "adamw"
    lr: float = Field(8e-5, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    schedule: Literal["constant", "cosine"] = "cosine"

    @property
    def backbones(self) -> tuple[str, ...]:
        return (self.backbone,)

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """What a completed entry reads."""
        return (self.modality,) if self.modality else BOTH_MODALITIES

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(f"{name}: {modality}" for name in self.inputs for modality in self.modalities)

    def completed(self, inputs: Inputs) -> Self:
        available = self._cells(inputs).modalities
        is_fused = self.model not in _ONE_MODALITY
        if is_fused and self.modality:
            raise ValueError(f"models: {self.model} reads both modalities. Remove its `modality`.")
        modality = None if is_fused else self.modality or available[0]
        if lacking := set([modality] if modality else BOTH_MODALITIES) - set(available):
            raise ValueError(
                f"models: {self.model} needs {lacking.pop()} cells. Add that column, or use single_stream."
            )
        if self.displaced_px or (self.misalign_px and not is_fused):
            raise ValueError("models: misalignment is set by `misalign_px`, on a model that fuses two modalities.")
        entry = self.model_copy(update={} if self.model == "cafnet" else _UNFUSED)
        done = ModelChoice.completed(entry, inputs)
        name = done.name if self.name or is_fused or len(available) == 1 else f"{done.name}-{modality}"
        return done.model_copy(update={"name": name, "modality": modality})

    def expand(self, inputs: Inputs) -> list[Self]:
        """Returns the completed models. A single-modality entry that names no modality gives a model for each."""
        available = self._cells(inputs).modalities
        if self.modality or self.model not in _ONE_MODALITY or len(available) == 1:
            return super().expand(inputs)
        models = []
        for modality in available:
            name = f"{self.name}-{modality}" if self.name else ""
            models.append(self.model_copy(update={"modality": modality, "name": name}).completed(inputs))
        return models

    def single_forms(self) -> dict[str, Any]:
        if self.modality:
            return {}
        # The misalignment experiment's narrower field of view is kept, and nothing else that needs two modalities.
        plain = _UNFUSED | {"model": "single_stream", "misalign_training": True}
        return {
            modality: self.model_copy(update=plain | {"modality": modality, "name": f"single_stream-{modality}"})
            for modality in self.modalities
        }

    def misaligned_forms(self) -> list[Self]:
        """A completed entry at each of its displacements but 0, which is itself."""
        return [
            self.model_copy(update={"displaced_px": px, "name": f"{self.name}-{px}px"})
            for px in sorted(set(self.misalign_px) - {0})
        ]

    def _variant(self, inputs: tuple[str, ...]) -> list[str]:
        words = []
        if self.co_attention == "conventional":
            words.append("conventional")
        elif self.co_attention == "off":
            words.append("no_ca")
        if not self.attention_fusion:
            words.append("no_af")
        if not self.colour_jitter:
            words.append("no_jitter")
        return words
