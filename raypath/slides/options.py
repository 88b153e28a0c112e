"""The settings that decide which tiles a slide gives, and their pixels."""

from typing import Literal, Self

from pydantic import Field

from raypath.strict import Strict

# Both belong in a bag's key. Raise the version whenever the same settings would give other tiles or pixels.
TILING_VERSION = 2
RESAMPLING_FILTER = "area"

# Where the coordinates of regions start: at the scanned bounds, as in QuPath, or at the corner of the whole image.
Origin = Literal["auto", "bounds", "image"]


class Tiling(Strict):
    """How a slide is cut into tiles. docs/settings.md explains each key."""

    mpp: float = Field(0.5, ge=0.05, le=32)
    tile: int = Field(256, ge=16, le=4096)
    mpp_tolerance: float = Field(0.005, ge=0, le=0.1)
    use_pyramid: bool = True
    tissue: Literal["any_stain", "h_and_e"] = "any_stain"
    min_tissue: float = Field(0.1, ge=0, le=1)
    fill_holes_um: float = Field(150, ge=0, le=2000)
    remove_pen: bool = True
    min_focus: float = Field(0.42, ge=0, le=1)
    edge_threshold: float = Field(0, ge=0, le=255)
    # OpenSlide applies no profile, so encoders trained on its tiles have seen the scanner's own values.
    icc: Literal["ignore", "apply"] = "ignore"
    max_corrupt: float = Field(0.01, ge=0, le=1)

    def unfiltered(self) -> Self:
        """The same settings without the filters that judge a tile's pixels, to read tiles that are already chosen."""
        return self.model_copy(update={"min_focus": 0, "edge_threshold": 0})
