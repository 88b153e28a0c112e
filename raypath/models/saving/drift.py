"""What a model's training patients were like, to tell when a new one is not. It holds no patient's own values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raypath.storage import files
from raypath.storage.bags import Bag, StoredBag
from raypath.storage.files import Arrays
from raypath.study.input_settings import MOST_FINDINGS
from raypath.tables.cell_text import quoted
from raypath.tables.table import level_of
from raypath.training.patients import Patient

_MOST_PATIENTS, _ENOUGH_FOR_SPREAD, _FEWEST_PATIENTS = 200, 30, 8
# One ordinary patient in a hundred lies beyond this percentile, and the margin spares most of those.
_USUAL_PERCENTILE, _DISTANCE_MARGIN = 99, 1.25
# A feature that barely varies must not decide alone, so this share of the mean variance is added to each.
_VARIANCE_FLOOR = 0.1
_MPP_TOLERANCE = 0.1
_PIXEL_SIZES = {"mpp": "it", "brightfield_mpp": "its brightfield", "fluorescence_mpp": "its fluorescence"}
_USUAL_DEVIATIONS = 5
# Among thousands of genes, every patient has a few that no training patient came near.
_USUAL_SHARE_OF_ODD_COLUMNS = 0.05

Recipes = Mapping[str, Mapping[str, Any]]
Flags = dict[tuple[str, str], str]


@dataclass(frozen=True)
class DriftReference:
    """Arrays by input: the `centre` and `variance` of patients' mean features, and the `reach` of their distances.

    Slides add their `scanners` and the range of their `mpp`, and tables their common `levels`.
    """

    arrays: Arrays

    @classmethod
    def of(cls, recipes: Recipes, patients: Sequence[Patient]) -> "DriftReference":
        arrays: Arrays = {}
        for name, recipe in recipes.items():
            having = [patient for patient in patients if name in patient.bags]
            own = _of_table(having, name) if "numeric" in recipe else _of_features(having, name)
            arrays |= files.prefixed(name, own | _of_headers(having, name))
        return cls(arrays)

    def flags(self, recipes: Recipes, patient: Patient, bags: Mapping[str, Bag]) -> Flags:
        """A sentence for each way in which the patient is unlike them, by input and way. `bags` are the patient's."""
        found: Flags = {}
        for name in recipes.keys() & bags.keys():
            own = files.unprefixed(name, self.arrays)
            ways = _odd_cells(own, recipes[name], bags[name]) if "levels" in own else _odd_features(own, bags[name])
            found |= {(name, way): text for way, text in (*_odd_headers(own, _details([patient], name)), *ways)}
        return found


def _details(patients: Sequence[Patient], name: str) -> list[dict[str, Any]]:
    return [bag.manifest.details for patient in patients for bag in patient.bags[name] if isinstance(bag, StoredBag)]


def _of_headers(patients: Sequence[Patient], name: str) -> Arrays:
    details = _details(patients, name)
    scanners = sorted({own["scanner"] for own in details if own.get("scanner")})
    arrays = {"scanners": files.json_array(scanners)} if scanners else {}
    for key in _PIXEL_SIZES:
        if mpps := [mpp for own in details if (mpp := _mpp(own, key))]:
            arrays[key] = np.array([min(mpps), max(mpps)])
    return arrays


def _mpp(details: Mapping[str, Any], key: str) -> float | None:
    """A pair of scans has a header for each modality."""
    return (details if key == "mpp" else details.get(key.removesuffix("_mpp"), {})).get("mpp")


def _odd_headers(known: Arrays, details: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for own in details:
        if "scanners" in known and own.get("scanner") not in (None, "", *files.from_json_array(known["scanners"])):
            yield "scanner", f"no training file came from the scanner {own['scanner']}"
        for key, subject in _PIXEL_SIZES.items():
            if key in known and (mpp := _mpp(own, key)):
                least, most = known[key]
                if not least / (1 + _MPP_TOLERANCE) <= mpp <= most * (1 + _MPP_TOLERANCE):
                    usual = " to ".join(dict.fromkeys((f"{least:.2g}", f"{most:.2g}")))
                    yield key, f"{subject} was scanned at {mpp:.2g} µm/px, and the training files at {usual}"


def _of_features(patients: Sequence[Patient], name: str) -> Arrays:
    if len(patients) < _FEWEST_PATIENTS:
        return {}
    sample = patients[:: math.ceil(len(patients) / _MOST_PATIENTS)]
    means, count = np.array([_mean(patient.read(name)) for patient in sample]), len(sample)
    centre, variance = means.mean(0), means.var(0)
    # Each is measured against the others alone, as a new patient will be.
    gaps = (means - centre) * count / (count - 1)
    others_variance = (count * variance - gaps * (means - centre)) / (count - 1)
    median, usual = np.percentile(_distance(gaps, others_variance), (50, _USUAL_PERCENTILE))
    # Over many independent features, everybody is nearly equally far, and a fixed margin would let anything pass.
    reach = min(usual * _DISTANCE_MARGIN, usual + (usual - median) / 2 if count >= _ENOUGH_FOR_SPREAD else math.inf)
    return {"centre": centre, "variance": variance, "reach": np.array(reach)}


def _odd_features(known: Arrays, bag: Bag) -> Iterator[tuple[str, str]]:
    if known.get("reach", 0) > 0:
        times = _distance(_mean(bag) - known["centre"], known["variance"]) / known["reach"]
        if times > 1:
            yield "distance", f"its features are unlike the training patients' ({times:.1f} times the usual limit)"


def _mean(bag: Bag) -> np.ndarray:
    return (bag.shares @ bag.features).astype(float)


def _distance(gaps: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The root mean square of gaps, in deviations, along the last axis."""
    floored = variance + _VARIANCE_FLOOR * variance.mean(-1, keepdims=True)
    return np.sqrt((gaps**2 / np.maximum(floored, 1e-24)).mean(-1))


def _of_table(patients: Sequence[Patient], name: str) -> Arrays:
    bags = [patient.read(name) for patient in patients]
    levels, users = np.unique(np.concatenate([np.unique(bag.records["levels"]) for bag in bags]), return_counts=True)
    numbers = np.ma.masked_invalid(np.concatenate([bag.features for bag in bags]))
    centre, deviation = numbers.mean(0), numbers.std(0)
    # A long tail is usual if training had it. Rounding up hides the value of the patient at its end.
    furthest = np.ceil(np.abs(numbers - centre).max(0) / deviation * _DISTANCE_MARGIN)
    reach = deviation * np.maximum(furthest, _USUAL_DEVIATIONS)
    reach[numbers.count(0) < _FEWEST_PATIENTS] = np.ma.masked
    return {"levels": levels[users > 1], "centre": centre.filled(0) * ~reach.mask, "reach": reach.filled(np.inf)}


def _odd_cells(known: Arrays, recipe: Mapping[str, Any], bag: Bag) -> Iterator[tuple[str, str]]:
    is_far = (abs(bag.features - known["centre"]) > known["reach"]).any(0)
    levels, unknown = bag.records["levels"], []
    is_unknown = ~np.isin(levels, known["levels"])
    for position in np.flatnonzero(is_unknown.any(0)):
        column = recipe["categorical"][position]
        if (levels[is_unknown[:, position], position] != level_of(column, "")).any():
            unknown.append(column)
    far = [recipe["numeric"][position] for position in np.flatnonzero(is_far)]
    columns = len(recipe["numeric"]) + len(recipe["categorical"])
    if columns <= MOST_FINDINGS:
        for column in far:
            yield column, f"'{column}' is far outside the training patients' range, perhaps in another unit"
        for column in unknown:
            yield column, f"the model does not know this value of '{column}', and ignores it"
    elif len(odd := far + unknown) > _USUAL_SHARE_OF_ODD_COLUMNS * columns:
        text = f"{len(odd):,} of {columns:,} columns are unlike the training patients', perhaps in another unit"
        yield "columns", f"{text}: {quoted(odd, 3)}"
