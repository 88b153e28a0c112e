"""`kind: features`. Bags made elsewhere are checked and stored like raypath's own."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np

from raypath.errors import RunError, SourceError
from raypath.inputs.base import BagRequest, Failure, FileRecipe, Source, fails_alone
from raypath.inputs.executor import Executor
from raypath.inputs.features.contents import Contents, open_hdf5, open_npy, open_torch
from raypath.inputs.features.headers import Header, read_header, read_top_header
from raypath.inputs.features.origins import STAMP_1_EXTRACTOR, find_origin, patches_file, plain_encoder_name
from raypath.inputs.summary import Workload
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest, StoredBag
from raypath.study.input_settings import FeaturesInput
from raypath.tables.table import Table

IMPORT_VERSION = 2
MAX_VALUES = 2**31
# The version of how tiles are placed on their slide. It is in the manifest and not in the key, so that only the bags
# that a new version may change are made again.
_PLACING_VERSION = 1
_OPENERS = {"h5": open_hdf5, "hdf5": open_hdf5, "npy": open_npy, "pt": open_torch}


class FeaturesRecipe(FileRecipe, frozen=True):
    """Turns `.h5`, `.npy` and `.pt` files into bags.

    Attributes:
        top_coords_only: Read coordinates only from `coords` of (tiles, 2) at the top of an HDF5 file. Placed tiles
            are sorted and others are not, so a model whose files were read this way must go on doing so.
    """

    settings: FeaturesInput
    top_coords_only: bool = False

    def as_trained(self, trained: Self) -> Self:
        return self.model_copy(update={"top_coords_only": trained.top_coords_only})

    def sources(self, table: Table, patients: Sequence[str]) -> list[Source | None]:
        paths = table.paths(self.settings.column)
        mpp_column = self.settings.mpp_column or table.find("mpp")
        # A patient's one file may be listed on the rows of several slides, and then has no single pixel size.
        mpps: dict[str, set[float]] = defaultdict(set)
        for path, mpp in zip(paths, table.numbers(mpp_column) if mpp_column else [], strict=False):
            if not math.isnan(mpp):
                mpps[path].add(mpp)
        return [
            Source(patient, path, min(mpps[path]) if len(mpps[path]) == 1 else None) if path else None
            for patient, path in zip(patients, paths, strict=True)
        ]

    def files_of(self, source: Source) -> list[str]:
        patches = self._patches_file(source.uri)
        return [source.uri, patches] if patches else [source.uri]

    def cache_key(self) -> list:
        cache_key: list = [IMPORT_VERSION, self.settings.tile_level0_px, self.settings.tile_um]
        if self.top_coords_only:
            cache_key.append("top_coords_only")
        return cache_key

    def accepts(self, manifest: Manifest) -> bool:
        if manifest.version == _PLACING_VERSION or _suffix(manifest.source) == "npy":
            return True
        is_stamp_1 = manifest.details.get("encoder", "").startswith(STAMP_1_EXTRACTOR)
        return not ("unplaced" in manifest.details or is_stamp_1 or self.settings.tile_um)

    def layout(self, manifest: Manifest) -> str:
        encoder = plain_encoder_name(manifest.details.get("encoder", ""))
        return f"{manifest.width} features from {encoder}" if encoder else super().layout(manifest)

    def inspect(self, source: Source) -> Workload:
        with _opened(source.uri):
            size_bytes = files.identity(source.uri)[1]
        return Workload(core_seconds=size_bytes / 1e8, disk_bytes=size_bytes)

    def make(self, name: str, requests: Sequence[BagRequest], executor: Executor) -> Iterator[StoredBag | Failure]:
        return executor.map(f"{name}: importing features", requests, self._import)

    def describe(self, manifests: Sequence[Manifest]) -> str:
        return "features made elsewhere."

    def export_name(self, uri: str) -> str:
        return posixpath.splitext(posixpath.basename(uri))[0]

    @fails_alone
    def _import(self, request: BagRequest) -> StoredBag:
        """Reads and checks a feature file, and publishes it as a bag, with its tiles' boxes if they are known."""
        uri = request.source.uri
        with _opened(uri) as (contents, path):
            array = contents.arrays[path]
            features = np.asarray(array, np.float16 if array.dtype == np.float16 else np.float32)
            header = self._header(uri, contents, path, rows=math.prod(features.shape[:-1]))
        if not features.size:
            reason = "no_tissue: the file has no rows"
            return bags.publish(
                request.folder, Manifest(source=uri, status="excluded", reason=reason, version=_PLACING_VERSION)
            )
        not_finite = int((~np.isfinite(features)).sum())
        if not_finite:
            raise SourceError(f"{not_finite} of its values are NaN or infinite. Extract it again, in higher precision.")
        features = features.reshape(-1, features.shape[-1])
        boxes, details = find_origin(header, self._patches_file(uri), len(features), request.source.mpp, self.settings)
        bag = Bag(features, {} if boxes is None else {"box": boxes})
        return bags.publish_single_part(request.folder, uri, bag, details, version=_PLACING_VERSION)

    def _header(self, uri: str, contents: Contents, features_path: str, rows: int) -> Header:
        if not self.top_coords_only:
            return read_header(contents, features_path, rows)
        return Header() if _suffix(uri) == "pt" else read_top_header(contents, features_path)

    def _patches_file(self, uri: str) -> str | None:
        patches = patches_file(uri, self.settings)
        return None if patches and self.top_coords_only and _suffix(patches) == "npz" else patches


def _suffix(uri: str) -> str:
    return uri.rpartition(".")[2].lower()


@contextmanager
def _opened(uri: str) -> Iterator[tuple[Contents, str]]:
    """Opens a feature file, and yields its contents and the path of the features among them."""
    if (suffix := _suffix(uri)) not in _OPENERS:
        raise SourceError("features must be in a .h5, .npy or .pt file.")
    try:
        with _OPENERS[suffix](uri) as contents:
            path = contents.features_path()
            array = contents.arrays[path]
            # Batch axes have a length of one, before or after that of the instances.
            long_axes = [length for length in array.shape[:-1] if length != 1]
            if array.dtype.kind not in "fiub" or array.ndim == 0 or len(long_axes) > 1:
                raise SourceError(f"it holds {array.dtype} of shape {array.shape}. Save numbers as (instances, width).")
            if array.size > MAX_VALUES:
                raise SourceError(
                    f"it holds {array.size:,} values, and a bag may hold {MAX_VALUES:,}. Split it by slide."
                )
            yield contents, path
    except RunError:  # the storage's fault, not the file's
        raise
    except (OSError, ValueError, EOFError, RuntimeError) as error:
        raise SourceError(f"it cannot be read as .{suffix} ({error}). Copy or save it again.") from error
