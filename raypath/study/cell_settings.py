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

    `displaced_px` is this model's own place among the experiment's `misalign_px`.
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
        has, is_fused = self._cells(inputs).modalities, self.model not in _ONE_MODALITY
        if is_fused and self.modality:
            raise ValueError(f"models: {self.model} reads both modalities. Remove its `modality`.")
        modality = None if is_fused else self.modality or has[0]
        if lacking := set([modality] if modality else BOTH_MODALITIES) - set(has):
            raise ValueError(
                f"models: {self.model} needs {lacking.pop()} cells. Add that column, or use single_stream."
            )
        if self.displaced_px or (self.misalign_px and not is_fused):
            raise ValueError("models: misalignment is set by `misalign_px`, on a model that fuses two modalities.")
        own = self.model_copy(update={} if self.model == "cafnet" else _UNFUSED)
        done = ModelChoice.completed(own, inputs)
        name = done.name if self.name or is_fused or len(has) == 1 else f"{done.name}-{modality}"
        return done.model_copy(update={"name": name, "modality": modality})

    def expand(self, inputs: Inputs) -> list[Self]:
        """A model of one modality that names none stands for one of each."""
        has = self._cells(inputs).modalities
        if self.modality or self.model not in _ONE_MODALITY or len(has) == 1:
            return super().expand(inputs)
        return [
            self.model_copy(update={"modality": own, "name": self.name and f"{self.name}-{own}"}).completed(inputs)
            for own in has
        ]

    def single_forms(self) -> dict[str, Any]:
        # They keep the misalignment experiment's narrower field of view, and nothing else that needs two modalities.
        plain = _UNFUSED | {"model": "single_stream", "misalign_training": True}
        return {
            own: self.model_copy(update=plain | {"modality": own, "name": f"single_stream-{own}"})
            for own in (() if self.modality else self.modalities)
        }

    def misaligned_forms(self) -> list[Self]:
        """A completed entry at each of its displacements but 0, which is itself."""
        return [
            self.model_copy(update={"displaced_px": px, "name": f"{self.name}-{px}px"})
            for px in sorted(set(self.misalign_px) - {0})
        ]

    def _variant(self, inputs: tuple[str, ...]) -> list[str]:
        attention = {"conventional": ["conventional"], "off": ["no_ca"]}.get(self.co_attention, [])
        return attention + ["no_af"] * (not self.attention_fusion) + ["no_jitter"] * (not self.colour_jitter)
