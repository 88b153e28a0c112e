"""A slide's tile features as TRIDENT and STAMP lay them out."""

import bisect
import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from raypath.encoders.presets import IMAGE_ENCODERS
from raypath.encoders.spec import Encoder
from raypath.inputs.base import FileRecipe
from raypath.inputs.feature_origins import OWN_ATTRIBUTE, plain_encoder_name
from raypath.inputs.slide import SlideRecipe
from raypath.storage import files
from raypath.storage.bags import Bag

# TRIDENT's magnification for a pixel size below each limit.
_MPP_LIMITS, _MAGNIFICATIONS = (0.16, 0.2, 0.3, 0.6, 1.2, 2.4), (80, 60, 40, 20, 10, 5)
# STAMP refuses files from a later release than its own. This one brought `tile_size_um`.
_STAMP_VERSION = "2.1.0"


@dataclass(frozen=True)
class Extraction:
    """How a slide's features were made. `encoder` is "" if that is not known, and `key` stands for all the settings."""

    encoder: str
    key: str
    tile_px: int
    tile_mpp: float
    details: Mapping[str, Any]

    @classmethod
    def of(cls, recipe: FileRecipe, details: Mapping[str, Any]) -> "Extraction":
        """That of a slide, or of imported features with boxes and a pixel size."""
        key = files.key_of(recipe.shaping())[:8]
        if isinstance(recipe, SlideRecipe):
            return cls(encoder_name(recipe.encoder), key, recipe.settings.tile, recipe.settings.mpp, details)
        tile_px = details.get("tile_px") or round(details["tile_um"] / details["mpp"])
        return cls(plain_encoder_name(details["encoder"]), key, tile_px, details["tile_um"] / tile_px, details)

    @property
    def overlap_px(self) -> int:
        return round(self.details.get("overlap_px", 0))

    def trident_paths(self, slide: str) -> tuple[str, str]:
        """Where the features and the patches lie in a job's folder."""
        folder = f"{_magnification(self.tile_mpp):g}x_{self.tile_px}px_{self.overlap_px}px_overlap"
        return f"{folder}/features_{self.encoder or 'unknown'}/{slide}.h5", f"{folder}/patches/{slide}_patches.h5"

    def stamp_path(self, slide: str) -> str:
        return f"{self.encoder or 'unknown'}-{self.key}/{slide}.h5"


def encoder_name(encoder: Encoder) -> str:
    """A preset's short name, or else the model's. Local files could hold any weights, so their digest is added."""
    source = PurePath(encoder.source)
    if source.is_absolute():
        return f"{plain_encoder_name(source.name)[:80]}_{plain_encoder_name(encoder.revision)[-8:]}"
    presets = (name for name, preset in IMAGE_ENCODERS.items() if preset.source == encoder.source)
    return plain_encoder_name(next(presets, encoder.source))


def trident_files(slide: str, bag: Bag, extraction: Extraction) -> tuple[bytes, bytes]:
    """The features file and the patches file."""
    boxes, details = bag.records["box"], extraction.details
    of_coords = {
        "name": slide,
        "savetodir": extraction.trident_paths(slide)[1].rpartition("/")[0],
        "patch_size": extraction.tile_px,
        "patch_size_level0": boxes[0, 2],
        "level0_magnification": _magnification(details["mpp"]),
        "target_magnification": _magnification(extraction.tile_mpp),
        "overlap": extraction.overlap_px,
        **dict(zip(("level0_width", "level0_height"), details.get("size_px", ()), strict=False)),
    }
    of_features = {"name": slide, "savetodir": extraction.trident_paths(slide)[0].rpartition("/")[0]}
    of_features |= {"encoder": extraction.encoder} if extraction.encoder else {}
    coords, own = {"coords": (boxes[:, :2], of_coords)}, _own_attribute(boxes, details)
    # The tools that read these cast nothing, and their networks are float32.
    return _hdf5(own, coords | {"features": (bag.features.astype(np.float32), of_features)}), _hdf5(own, coords)


def stamp_file(bag: Bag, extraction: Extraction) -> bytes:
    """The features, which stay float32 if they are, with their corners in µm."""
    boxes, details = bag.records["box"], extraction.details
    tile_um = details.get("tile_um") or math.sqrt(boxes[0, 2:].prod()) * details["mpp"]
    # Pixels need not be square, and tiles are.
    mpp_xy = details["mpp"] * math.sqrt(boxes[0, 2:].prod()) / boxes[0, 2:]
    attributes = {
        "stamp_version": _STAMP_VERSION,
        "extractor": extraction.encoder,
        "code_hash": extraction.key,
        "feat_type": "tile",
        "unit": "um",
        "tile_size_um": float(tile_um),
        "tile_size_px": extraction.tile_px,
    }
    datasets: dict[str, Any] = {"feats": (bag.features, {}), "coords": ((boxes[:, :2] * mpp_xy).astype(np.float32), {})}
    return _hdf5(attributes | _own_attribute(boxes, details), datasets)


def _magnification(mpp: float) -> float:
    bucket = bisect.bisect(_MPP_LIMITS, mpp)
    return _MAGNIFICATIONS[bucket] if bucket < len(_MAGNIFICATIONS) else round(10 / mpp, 2)


def _own_attribute(boxes: np.ndarray, details: Mapping[str, Any]) -> dict[str, Any]:
    known = {name: details[name] for name in ("mpp", "size_px", "bounds_px", "scanner") if name in details}
    return {OWN_ATTRIBUTE: json.dumps(known | {"box_px": boxes[0, 2:].tolist()})}


def _hdf5(attributes: Mapping[str, Any], datasets: Mapping[str, tuple[np.ndarray, Mapping[str, Any]]]) -> bytes:
    import h5py

    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs.update(attributes)
        for name, (array, own) in datasets.items():
            file.create_dataset(name, data=array).attrs.update(own)
    return content.getvalue()
