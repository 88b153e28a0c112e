"""The settings of each input kind."""

from typing import Annotated, Literal

from pydantic import Field

from raypath.slides.options import Tiling
from raypath.strict import Strict
from raypath.study.fields import EncoderName, LocalPath, StudyPath, Text, Texts


class SlideInput(Tiling):
    """Whole-slide files, as tile features."""

    kind: Literal["slide"]
    column: Text
    encoder: EncoderName
    weights: LocalPath | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    mpp_column: Text | None = None
    mask_column: Text | None = None


class ReportInput(Strict):
    """Report files, as passage embeddings."""

    kind: Literal["report"]
    column: Text
    encoder: EncoderName
    weights: LocalPath | None = None
    mask: bool = True
    mask_terms: Texts = ()
    passage_tokens: int = Field(80, ge=8)


class TableInput(Strict):
    """Columns of the cohort, or of another table joined on the patient."""

    kind: Literal["table"]
    columns: Texts = Field(min_length=1)
    file: StudyPath | None = None
    exclude: Texts = ()
    categorical: Texts = ()
    scaling: Literal["standard", "quantile"] = "quantile"


class FeaturesInput(Strict):
    """Bags made elsewhere."""

    kind: Literal["features"]
    column: Text


FileInput = SlideInput | ReportInput | FeaturesInput
InputSettings = Annotated[FileInput | TableInput, Field(discriminator="kind")]
