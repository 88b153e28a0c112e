"""The settings of each input kind."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raypath.slides.options import Origin, Tiling
from raypath.strict import Strict
from raypath.study.fields import EncoderName, LocalPath, StudyPath, Text, Texts

Modality = Literal["brightfield", "fluorescence"]
_Side = Annotated[int, Field(ge=32, le=4096)]
OcrEngine = Literal["local", "textract"]


def _on_s3(prefix: str) -> str:
    if not re.match(r"s3://[^/]", prefix):
        raise ValueError("give an s3://bucket/prefix, since Textract reads only from S3")
    return prefix.rstrip("/")


Staging = Annotated[Text, AfterValidator(_on_s3)]


class SlideInput(Tiling):
    """Whole-slide files, as tile features."""

    kind: Literal["slide"]
    column: Text
    encoder: EncoderName
    weights: LocalPath | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    mpp_column: Text | None = None
    mask_column: Text | None = None
    mask_origin: Origin = "auto"
    scenes: Literal["all", "first"] = "all"


class ImageInput(Strict):
    """Ordinary images, as one feature vector each. `size` is the height and the width that all are resized to."""

    kind: Literal["image"]
    column: Text
    encoder: EncoderName
    weights: LocalPath | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    size: tuple[_Side, _Side] = (384, 512)
    copies: int = Field(3, ge=0, le=50)
    max_value: float | None = Field(None, gt=0)


class ReportInput(Strict):
    """Report files, as passage embeddings. `staging` holds local ones for as long as Textract reads them."""

    kind: Literal["report"]
    column: Text
    encoder: EncoderName
    weights: LocalPath | None = None
    mask: bool = True
    mask_terms: Texts = ()
    keep_tables: bool = True
    passage_tokens: int = Field(80, ge=8)
    ocr: OcrEngine = "local"
    staging: Staging | None = None


# A wider table holds measured features, such as genes, and not findings that somebody could list one by one.
MOST_FINDINGS = 100


class TableInput(Strict):
    """Columns of the cohort, or of another table joined on the patient."""

    kind: Literal["table"]
    columns: Texts = Field(min_length=1)
    file: StudyPath | None = None
    patient: Text | None = None
    exclude: Texts = ()
    allow: Texts = ()
    identical_rows: Literal["same_patient", "coincidence"] | None = None
    categorical: Texts = ()
    scaling: Literal["standard", "quantile"] = "quantile"


class FeaturesInput(Strict):
    """Bags made elsewhere. The other keys place the tiles of files that do not say enough themselves."""

    kind: Literal["features"]
    column: Text
    patches: StudyPath | None = None
    tile_level0_px: int | None = Field(None, ge=1, le=100_000)
    tile_um: float | None = Field(None, gt=0, le=100_000)
    mpp_column: Text | None = None

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if self.tile_level0_px and self.tile_um:
            raise ValueError("give `tile_level0_px` if the files' coords are in pixels, or `tile_um` if in µm")
        return self


class ScansInput(Strict):
    """Pairs of multi-plane cytology scans, as aligned cell images."""

    modalities: ClassVar[tuple[Modality, ...]] = ("brightfield", "fluorescence")

    kind: Literal["scans"]
    brightfield: Text
    fluorescence: Text
    mpp: float = Field(0.23, gt=0)
    patch: int = Field(256, ge=64, le=512, multiple_of=32)
    drop_low_contrast: float = Field(0.05, ge=0, lt=1)
    max_disagreement_px: float = Field(8, gt=0)
    neighbours: int = Field(15, ge=1, le=100)
    brightfield_scene: int | None = Field(None, ge=0)
    fluorescence_scene: int | None = Field(None, ge=0)
    detector: LocalPath | None = None
    nucleus_um: float = Field(9, ge=1, le=100)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.brightfield, self.fluorescence


class CellsInput(Strict):
    """Folders of ready cell images. `column` is another name for `brightfield`, for a study that has nothing else."""

    kind: Literal["cells"]
    column: Text | None = None
    brightfield: Text | None = None
    fluorescence: Text | None = None
    patch: int | None = Field(None, ge=32, le=1024)
    max_value: float | None = Field(None, gt=0)

    @property
    def modalities(self) -> tuple[Modality, ...]:
        has: dict[Modality, str | None] = {
            "brightfield": self.column or self.brightfield,
            "fluorescence": self.fluorescence,
        }
        return tuple(modality for modality, column in has.items() if column)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.column, self.brightfield, self.fluorescence)))

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.column) == bool(self.brightfield or self.fluorescence):
            raise ValueError("give `column` for one modality, or else `brightfield` and `fluorescence`")
        return self


CELL_KINDS = ("scans", "cells")
FileInput = SlideInput | ImageInput | ReportInput | FeaturesInput | ScansInput | CellsInput
InputSettings = Annotated[FileInput | TableInput, Field(discriminator="kind")]
