"""The nuclei of brightfield scans, found a region at a time and cached apart from the cells."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raypath.cytology.nuclei.regions import Detector, Field, find_nuclei, load_detector, read_field, working_mpp
from raypath.inputs.base import Failure, Source, fails_alone, whole_groups
from raypath.inputs.executor import Executor
from raypath.inputs.scans.surveys import StoredSurvey
from raypath.inputs.slide.identities import require_unchanged
from raypath.slides.coordinates import Box, cells_between
from raypath.slides.scans import open_scan
from raypath.storage import files
from raypath.study.input_settings import ScansInput

_REGION_PX = 4096


@dataclass(frozen=True)
class Nuclei:
    """Level-0 points (n, 2) of the scan whose bag goes in `folder`, or of one region of it."""

    folder: str
    points: np.ndarray
    number: int = 0


@dataclass(frozen=True)
class _Region:
    folder: str
    source: Source
    identity: str
    number: int
    box: Box
    field: Field | None = None


def nuclei_of(
    name: str, surveys: Sequence[StoredSurvey], settings: ScansInput, key: str, executor: Executor
) -> Iterator[Nuclei | Failure]:
    """Yields once for each survey. `key` stands for the detector and its settings."""
    uris, regions = {}, []
    for own in surveys:
        folder = own.request.folder
        uris[folder] = f"{own.request.store}/cache/nuclei/{files.key_of(own.request.identity, key)}.safetensors"
        if cached := files.read_arrays(uris[folder]):
            yield Nuclei(folder, cached["points"])
            continue
        size_px = np.array(own.details["brightfield"]["size_px"])
        corners = cells_between((0, 0), -(-size_px // _REGION_PX)) * _REGION_PX
        boxes = np.hstack([corners, np.minimum(_REGION_PX, size_px - corners)]).tolist()
        regions += [
            _Region(folder, own.request.source, own.request.identity, n, tuple(box)) for n, box in enumerate(boxes)
        ]

    if settings.detector:
        parts = executor.encode(f"{name}: finding nuclei", regions, partial(_read, settings), partial(_start, settings))
    else:  # it has no weights to keep loaded, and no use for a GPU
        parts = executor.map(f"{name}: finding nuclei", regions, partial(_read_and_detect, settings))
    for group in whole_groups(parts, Counter(region.folder for region in regions)):
        if isinstance(group, Failure):
            yield group
        else:
            points = np.unique(np.vstack([part.points for part in group]), axis=0)
            files.write_arrays(uris[group[0].folder], {"points": points})
            yield Nuclei(group[0].folder, points)


@fails_alone
def _read(settings: ScansInput, region: _Region) -> _Region:
    with open_scan(region.source.uri, region.source.mpp, settings.brightfield_scene) as scan:
        require_unchanged(region.source, region.identity)
        return replace(region, field=read_field(scan, region.box, working_mpp(settings.detector, settings.nucleus_um)))


def _read_and_detect(settings: ScansInput, region: _Region) -> Nuclei | Failure:
    return _start(settings, "cpu")(_read(settings, region))


def _start(settings: ScansInput, device: str) -> "partial[Nuclei | Failure]":
    return partial(_detect, load_detector(settings.detector, device, settings.nucleus_um))


@fails_alone
def _detect(detector: Detector, region: _Region) -> Nuclei:
    assert region.field
    return Nuclei(region.folder, find_nuclei(region.field, detector)[0], region.number)
