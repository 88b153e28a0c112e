"""Opens a pair of scans and caches its survey (alignment and illumination), so that new cell settings reuse it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np

from raypath.cytology.illumination import Illumination
from raypath.cytology.registration.rigid import Alignment
from raypath.cytology.survey import Survey, grid_step, survey_pair
from raypath.errors import SourceError
from raypath.inputs.base import BagRequest, Source
from raypath.inputs.slide.identities import require_unchanged
from raypath.slides.readers.places import NeedsCopyError
from raypath.slides.scans import Scan, open_scan
from raypath.storage import files, staging
from raypath.storage.ranges import Identity
from raypath.study.input_settings import ScansInput


@dataclass(frozen=True)
class StoredSurvey:
    """A cached survey, with the details from both scans' headers. The overlay picture stays in storage."""

    request: BagRequest
    uri: str
    survey: Survey
    details: dict[str, Any]

    @property
    def overlay_uri(self) -> str:
        return f"{self.uri}/overlay.jpg"


@contextmanager
def open_pair(source: Source, settings: ScansInput, *, headers_only: bool = False) -> Iterator[tuple[Scan, Scan]]:
    """Opens the brightfield and the fluorescence scan, each of which must have a pixel size."""
    copies = [] if headers_only else copies_for(source, settings)
    with (
        staging.room_for(copies) if copies else nullcontext(),
        _open(source, settings, "brightfield", headers_only=headers_only) as brightfield,
        _open(source, settings, "fluorescence", headers_only=headers_only) as fluorescence,
    ):
        if not brightfield.is_brightfield and len(brightfield.channels) > 1:
            raise SourceError(
                f"it has the channels {', '.join(brightfield.channels)}, so it is not brightfield. "
                "Are the two columns swapped?"
            )
        grid_step(brightfield, settings.mpp)
        yield brightfield, fluorescence


def copies_for(source: Source, settings: ScansInput) -> list[Sequence[Identity]]:
    """Returns the S3 objects of each scan that cannot be read by ranges, and so needs a local copy."""
    copies = []
    for modality, uri in ("brightfield", source.uri), ("fluorescence", source.fluorescence):
        if files.is_remote(uri):
            try:
                with _open(source, settings, modality, headers_only=True) as scan:
                    copies.append(scan.place.would_copy if scan.place else ())
            except NeedsCopyError as unread:
                copies.append(unread.parts)
    return list(filter(None, copies))


def survey_once(request: BagRequest, settings: ScansInput, uri: str) -> StoredSurvey:
    """Returns the survey that is cached under `uri`, and makes it first if it is missing or incomplete.

    Raises SourceError if the scans cannot be aligned.
    """
    details, arrays = files.read_json(f"{uri}/survey.json"), files.read_arrays(f"{uri}/survey.safetensors")
    if details is None or arrays is None:
        with open_pair(request.source, settings) as (brightfield, fluorescence):
            require_unchanged(request.source, request.identity)
            survey, overlay = survey_pair(brightfield, fluorescence)
            details = {"brightfield": _header(brightfield), "fluorescence": _header(fluorescence)}
        details |= {"score": float(survey.alignment.score), "confidence": float(survey.alignment.confidence)}
        arrays = {
            "matrix": survey.alignment.matrix,
            "floor": survey.illumination.floor,
            "gain": survey.illumination.gain,
        }
        files.write_bytes(f"{uri}/overlay.jpg", bytes(imagecodecs.jpeg8_encode(overlay, level=90)))
        files.write_arrays(f"{uri}/survey.safetensors", arrays)
        files.write_json(f"{uri}/survey.json", details)
    illumination = Illumination(arrays["floor"], arrays["gain"], tuple(details["fluorescence"]["size_px"]))
    alignment = Alignment(np.array(arrays["matrix"]), details["score"], details["confidence"])
    stored = StoredSurvey(request, uri, Survey(illumination, alignment), details)
    if not alignment.ok:
        raise SourceError(
            f"it cannot be aligned with {request.source.fluorescence} (confidence {alignment.confidence:.1f}). Check "
            f"that both show the same slide and have the right pixel sizes. The best try is {stored.overlay_uri}."
        )
    return stored


def _header(scan: Scan) -> dict[str, Any]:
    stated = {name: getattr(scan, name) for name in ("size_px", "mpp", "planes", "channels")}
    return stated | {"bounds_px": scan.backend.bounds_px}


def _open(source: Source, settings: ScansInput, modality: str, *, headers_only: bool) -> Scan:
    """Opens the scan of one modality. Errors about the fluorescence scan name its file."""
    uri, mpp, scene = source.uri, source.mpp, settings.brightfield_scene
    error_prefix = ""
    if modality == "fluorescence":
        uri, mpp, scene = source.fluorescence, source.fluorescence_mpp, settings.fluorescence_scene
        error_prefix = f"its fluorescence scan, {uri}: "
    try:
        scan = open_scan(uri, mpp, scene, scene_setting=f"{modality}_scene", headers_only=headers_only)
    except SourceError as error:
        raise SourceError(f"{error_prefix}{error}") from error
    if scan.mpp is None:
        scan.close()
        raise SourceError(
            f"{error_prefix}its header has no plausible pixel size. Add a {modality}_mpp column to the cohort."
        )
    return scan
