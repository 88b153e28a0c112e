"""`kind: features`. Bags made elsewhere are checked and stored like raypath's own."""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from raypath.errors import RunError, SourceError
from raypath.inputs.base import Failure, FileRecipe, Order, Source, Workload, fails_alone
from raypath.inputs.feature_origins import Header, find_origin, open_hdf5, patches_file, plain_encoder_name, read_header
from raypath.inputs.spread import Spread
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest, StoredBag
from raypath.study.input_settings import FeaturesInput
from raypath.study.tables import Table

IMPORT_VERSION = 2
MAX_VALUES = 2**31
_ARRAY_NAMES = ("features", "feats", "patch_embeddings")


class FeaturesRecipe(FileRecipe, frozen=True):
    """`.h5`, `.npy` and `.pt` files to bags."""

    settings: FeaturesInput

    def sources(self, table: Table, patients: Sequence[str]) -> list[Source | None]:
        paths, mpp_column = table.paths(self.settings.column), self.settings.mpp_column or table.find("mpp")
        # A patient's one file may stand on the rows of several slides, and then has no one pixel size.
        mpps: dict[str, set[float]] = defaultdict(set)
        for path, mpp in zip(paths, table.numbers(mpp_column) if mpp_column else [], strict=False):
            if not math.isnan(mpp):
                mpps[path].add(mpp)
        return [
            Source(patient, path, min(mpps[path]) if len(mpps[path]) == 1 else None) if path else None
            for patient, path in zip(patients, paths, strict=True)
        ]

    def files_of(self, source: Source) -> list[str]:
        return [source.uri, *filter(None, [patches_file(source.uri, self.settings)])]

    def shaping(self) -> list:
        return [IMPORT_VERSION, self.settings.tile_level0_px, self.settings.tile_um]

    def layout(self, manifest: Manifest) -> str:
        encoder = plain_encoder_name(manifest.details.get("encoder", ""))
        return f"{manifest.width} features from {encoder}" if encoder else super().layout(manifest)

    def inspect(self, source: Source) -> Workload:
        with _opened(source.uri):
            size_bytes = files.identity(source.uri)[1]
        return Workload(core_seconds=size_bytes / 1e8, disk_bytes=size_bytes)

    def make(self, name: str, orders: Sequence[Order], spread: Spread) -> Iterator[StoredBag | Failure]:
        return spread.map(f"{name}: importing features", orders, self._import)

    @fails_alone
    def _import(self, order: Order) -> StoredBag:
        uri = order.source.uri
        with _opened(uri) as array:
            features = np.asarray(array, np.float16 if array.dtype == np.float16 else np.float32)
            header = read_header(array.file, array) if hasattr(array, "attrs") else Header()
        if not features.size:
            return bags.publish(
                order.folder,
                Manifest(source=uri, status="excluded", reason="no_tissue: the file has no rows"),
            )
        if bad := int((~np.isfinite(features)).sum()):
            raise SourceError(f"{bad} of its values are NaN or infinite. Extract it again, in higher precision.")
        features = features.reshape(-1, features.shape[-1])
        patches = patches_file(uri, self.settings)
        boxes, details = find_origin(header, patches, len(features), order.source.mpp, self.settings)
        return bags.publish_whole(order.folder, uri, Bag(features, {} if boxes is None else {"box": boxes}), details)


@contextmanager
def _opened(uri: str) -> Iterator[Any]:
    """The file's array of features, not yet read where the format allows."""
    openers = {"h5": _hdf5, "hdf5": _hdf5, "npy": _numpy, "pt": _torch}
    suffix = uri.rpartition(".")[2].lower()
    if suffix not in openers:
        raise SourceError("features must be in a .h5, .npy or .pt file.")
    try:
        with openers[suffix](uri) as array:
            if array.dtype.kind not in "fiub" or not (array.ndim in (1, 2) or array.shape[:-2] == (1,)):
                raise SourceError(f"it holds {array.dtype} of shape {array.shape}. Save numbers as (instances, width).")
            if array.size > MAX_VALUES:
                raise SourceError(
                    f"it holds {array.size:,} values, and a bag may hold {MAX_VALUES:,}. Split it by slide."
                )
            yield array
    except RunError:  # the storage's fault, not the file's
        raise
    except (OSError, ValueError, EOFError, RuntimeError) as error:
        raise SourceError(f"it cannot be read as .{suffix} ({error}). Copy or save it again.") from error


@contextmanager
def _hdf5(uri: str) -> Iterator[Any]:
    with open_hdf5(uri) as content:
        yield _named_array(content)


@contextmanager
def _numpy(uri: str) -> Iterator[Any]:
    if not files.is_remote(uri):
        yield np.lib.format.open_memmap(uri, "r")
        return
    with files.reading(uri) as file:
        yield np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def _torch(uri: str) -> Iterator[Any]:
    import torch

    try:
        with files.reading(uri) as file, torch.serialization.safe_globals(_float_array_parts()):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise SourceError(
            "it holds Python objects, which could run code when loaded. Save a plain tensor or .npy."
        ) from None
    tensor = _named_array(content) if isinstance(content, dict) else content
    if isinstance(tensor, np.ndarray):
        tensor = torch.from_numpy(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise SourceError(f"it holds a {type(tensor).__name__}. Save one tensor of (instances, width).")
    yield (tensor if tensor.dtype == torch.float16 else tensor.float()).numpy(force=True)


def _float_array_parts() -> list[Any]:
    """What unpickles a NumPy array of floats, which is what TRIDENT's `.pt` holds, and nothing else."""
    rebuild = np.zeros(0).__reduce__()[0]
    dtypes = (np.dtypes.Float16DType, np.dtypes.Float32DType, np.dtypes.Float64DType)
    return [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype, *dtypes]


def _named_array(content: Any) -> Any:
    for name in _ARRAY_NAMES:
        if name in content:
            return content[name]
    raise SourceError(f"it holds {list(content)[:10]} and none of {list(_ARRAY_NAMES)}. Name the array 'features'.")
