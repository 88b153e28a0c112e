"""Opens a file of features or coordinates as named arrays with attributes, whatever its format."""

import pickle
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raypath.errors import SourceError
from raypath.storage import files

FEATURE_NAMES = ("features", "feats", "patch_embeddings", "embeddings", "tile_embeds")


@dataclass(frozen=True)
class Contents:
    """What a file holds, by path, such as `slide/coords`. The file's top level has the path "".

    Attributes:
        arrays: The arrays. Where the format allows, their values are not yet read.
        attributes: The attributes of each group and array.
    """

    arrays: Mapping[str, Any]
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def named(self, names: Sequence[str]) -> list[str]:
        """Returns the paths of arrays with one of these names, in any group and case, in the order of `names`."""
        return [path for name in names for path in self.arrays if posixpath.basename(path).lower() == name]

    def features_path(self) -> str:
        """Returns the path of the features: at the top level, or else in the only group that has any."""
        paths = self.named(FEATURE_NAMES)
        if not paths:
            raise SourceError(
                f"it holds {list(self.arrays)[:10]} and none of {list(FEATURE_NAMES)}. Name the array 'features'."
            )
        if at_top := [path for path in paths if "/" not in path]:
            return at_top[0]
        if len(set(map(posixpath.dirname, paths))) > 1:
            raise SourceError(f"it holds features in several groups: {paths[:10]}. Save each slide's in its own file.")
        return paths[0]


@contextmanager
def open_hdf5(uri: str) -> Iterator[Contents]:
    """Opens an HDF5 file. An array is read only when it is used."""
    import h5py

    with files.reading(uri) as file, h5py.File(file) as content:
        paths = list(content)  # `visit` leaves out links
        content.visit(paths.append)
        nodes = {path: content.get(path) for path in paths}
        nodes = {path: node for path, node in nodes.items() if node is not None}
        arrays = {
            path: node for path, node in nodes.items() if isinstance(node, h5py.Dataset) and node.shape is not None
        }
        yield Contents(arrays, {"": content.attrs} | {path: node.attrs for path, node in nodes.items()})


@contextmanager
def open_npy(uri: str) -> Iterator[Contents]:
    """Opens a NumPy file of one array."""
    if not files.is_remote(uri):
        yield Contents({"features": np.lib.format.open_memmap(uri, "r")})
        return
    with files.reading(uri) as file:
        yield Contents({"features": np.lib.format.read_array(file, allow_pickle=False)})


@contextmanager
def open_npz(uri: str) -> Iterator[Contents]:
    """Opens a NumPy archive."""
    with files.reading(uri) as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        yield Contents(dict(archive))


@contextmanager
def open_torch(uri: str) -> Iterator[Contents]:
    """Opens a saved tensor, or a dictionary whose tensors become arrays and whose other entries become attributes."""
    import torch

    try:
        with files.reading(uri) as file, torch.serialization.safe_globals(_numpy_pickle_globals()):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise SourceError(
            "it holds Python objects, which could run code when loaded. Save a plain tensor or .npy."
        ) from None
    if not isinstance(content, dict | np.ndarray | torch.Tensor):
        raise SourceError(f"it holds a {type(content).__name__}. Save one tensor of (instances, width).")
    arrays: dict[str, np.ndarray] = {}
    attributes: dict[str, dict[str, Any]] = {}
    for path, value in _leaves(content if isinstance(content, dict) else {"features": content}):
        if isinstance(value, np.ndarray):
            arrays[path] = value
        elif isinstance(value, torch.Tensor):
            needs_cast = value.is_floating_point() and value.dtype != torch.float16  # NumPy has no bfloat16
            arrays[path] = (value.float() if needs_cast else value).numpy(force=True)
        else:
            group, name = posixpath.split(path)
            attributes.setdefault(group, {})[name] = value
    yield Contents(arrays, attributes)


def _leaves(content: dict[Any, Any], group: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the path and value of each entry of nested dictionaries."""
    for name, value in content.items():
        path = posixpath.join(group, str(name))
        if isinstance(value, dict):
            yield from _leaves(value, path)
        else:
            yield path, value


def _numpy_pickle_globals() -> list[Any]:
    """Returns the globals that unpickle a NumPy array of numbers, as in TRIDENT's `.pt`, and nothing else."""
    rebuild = np.zeros(0).__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64")]
    return [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype, *dtypes]
