"""Reads and writes whole files by URI, which is an absolute local path or `s3://bucket/key`.

A file appears whole or not at all. If a power cut leaves half a file, the readers treat it as absent.
"""

import errno
import hashlib
import json
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import safetensors.numpy
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, PartialCredentialsError, ProfileNotFound
from safetensors import SafetensorError

from raypath.errors import S3Error, SourceError, StorageError

Arrays = dict[str, np.ndarray]

_DRAFT_PREFIX = ".raypath-draft-"
_COPY_BYTES = 8 << 20


def is_remote(uri: str) -> bool:
    """Whether the URI names an S3 object."""
    return uri.startswith("s3://")


def filesystem(uri: str) -> fsspec.AbstractFileSystem:
    """Returns the file system that holds the URI."""
    if is_remote(uri):
        public_buckets = os.environ.get("RAYPATH_PUBLIC_BUCKETS", "").replace("s3://", "").replace(",", " ").split()
        bucket = uri.split("/")[2]
        # Other processes write to the same prefix, so a cached listing would be stale.
        return fsspec.filesystem("s3", use_listings_cache=False, anon=bucket in public_buckets)
    return fsspec.filesystem("file", auto_mkdir=True)


def resolve(path: str, folder: str) -> str:
    """Makes a path absolute, starting at the folder of the file that names it."""
    if is_remote(path):
        return path.rstrip("/")
    path = os.path.expanduser(path)  # noqa: PTH111  It leaves a name like ~old.npy alone, where pathlib raises.
    if is_remote(folder) and not path.startswith("/"):
        return "s3://" + posixpath.normpath(f"{folder.removeprefix('s3://')}/{path}")
    joined = Path(folder, path)
    normalised = os.path.normpath(joined)
    # Stored bags are keyed on the normalised path, so it is used whenever it names the same file.
    if ".." not in joined.parts or os.path.realpath(joined) == os.path.realpath(normalised):
        return normalised
    return _resolve_parent_steps(joined)


def _resolve_parent_steps(path: Path) -> str:
    """Returns the path without `..`. After a linked folder, `..` leads to the parent of the link's target."""
    reached = Path()
    for part in path.parts:
        if part == ".." and reached.is_symlink():
            reached = Path(os.path.realpath(reached))
        reached = Path(os.path.normpath(reached / part))
    return str(reached)


@contextmanager
def storage_errors(uri: str) -> Iterator[None]:
    """Raises a StorageError for a failure of the whole storage. A failure of one file stays an OSError."""
    try:
        yield
    except (NoCredentialsError, PartialCredentialsError, ProfileNotFound) as error:
        raise StorageError(
            f"{uri}: {error}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
            "name a bucket that needs none in RAYPATH_PUBLIC_BUCKETS."
        ) from error
    except BotoCoreError as error:
        raise StorageError(
            f"{uri}: S3 is out of reach ({type(error).__name__}). Check the network and AWS_ENDPOINT_URL, and run "
            "again; what was finished is kept."
        ) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(
                f"{uri}: the disk is full. Free some space and run again; what was finished is kept."
            ) from error
        reply = error.__cause__
        if isinstance(reply, ClientError) and not isinstance(error, FileNotFoundError):
            code = reply.response["Error"].get("Code")
            if isinstance(error, PermissionError):
                remedy = "Check the credentials and the bucket's policy"
            else:
                remedy = "Run again"
            raise S3Error(f"S3 answered {code} for {uri}. {remedy}.") from error
        raise


def exists(uri: str) -> bool:
    """Whether a file or folder exists at the URI."""
    with storage_errors(uri):
        return filesystem(uri).exists(uri)


def is_file(uri: str) -> bool:
    """Whether the URI names an existing file, and not a folder."""
    with storage_errors(uri):
        try:
            return filesystem(uri).info(uri)["type"] == "file" if is_remote(uri) else Path(uri).is_file()
        except FileNotFoundError:
            return False


def is_empty(uri: str) -> bool:
    """Whether the URI names nothing, or an empty folder."""
    with storage_errors(uri):
        return not (exists(uri) and filesystem(uri).ls(uri))


def size_bytes(uri: str) -> int:
    """Returns a file's size."""
    with storage_errors(uri):
        return filesystem(uri).size(uri)


def read_bytes(uri: str) -> bytes:
    """Reads a whole file."""
    with storage_errors(uri):
        return filesystem(uri).cat_file(uri)


def read_start(uri: str, length: int) -> bytes:
    """Reads a file's first `length` bytes."""
    with storage_errors(uri), filesystem(uri).open(uri, cache_type="none") as file:
        return file.read(length)


def digest(uri: str) -> str:
    """Returns the SHA-256 of a file's content."""
    sha256 = hashlib.sha256()
    with reading(uri) as file:
        while block := file.read(_COPY_BYTES):
            sha256.update(block)
    return sha256.hexdigest()


@contextmanager
def reading(uri: str) -> Iterator[IO[bytes]]:
    """Opens a file for reading. Only the parts that are read are fetched."""
    with storage_errors(uri), filesystem(uri).open(uri) as file:
        yield file


@contextmanager
def writing(uri: str) -> Iterator[IO[bytes]]:
    """Opens a file for writing in pieces, for content that is too large to build in memory."""
    with _replacing(uri) as target, filesystem(uri).open(target, "wb") as file:
        try:
            yield file
        except BaseException:
            if is_remote(uri):  # closing would upload the partial content
                file.closed = True
                file.discard()
            raise


def write_bytes(uri: str, content: bytes) -> None:
    """Writes a file, and its folders if they are missing."""
    with _replacing(uri) as target:
        filesystem(uri).pipe_file(target, content)


def upload(path: Path, uri: str) -> None:
    """Copies a local file without holding it in memory."""
    with _replacing(uri) as target:
        filesystem(uri).put_file(str(path), target)


def copy_file(source: str, target: str) -> None:
    """Copies a file between any two places, without holding it in memory."""
    with reading(source) as original, writing(target) as copy:
        shutil.copyfileobj(original, copy, _COPY_BYTES)


@contextmanager
def _replacing(uri: str) -> Iterator[str]:
    """Yields the path to write to, so that a failed write leaves the earlier file whole.

    On a disk that is a draft, which is renamed afterwards. S3 replaces objects atomically by itself.
    """
    with storage_errors(uri):
        if is_remote(uri):
            yield uri
            return
        draft = Path(uri).with_name(f"{_DRAFT_PREFIX}{uuid.uuid4().hex}")
        try:
            yield str(draft)
            draft.replace(uri)
        finally:
            with suppress(OSError):
                draft.unlink()


def remove_file(uri: str) -> None:
    """Removes a file if it exists. Use it only on files that raypath made."""
    with storage_errors(uri), suppress(FileNotFoundError):
        filesystem(uri).rm_file(uri)


def remove_folder(uri: str) -> None:
    """Removes a folder if it exists. Use it only on folders that raypath made."""
    store = filesystem(uri)
    if not is_remote(uri):
        if store.isdir(uri):
            store.rm(uri, recursive=True)
        return
    for name in names_below(uri):
        remove_file(f"{uri}/{name}")


def remove_empty_folders(folder: str, top: str) -> None:
    """Removes a folder if it is empty, and likewise its parents below `top`. S3 has no empty folders."""
    with suppress(OSError):
        while not is_remote(folder) and folder.startswith(f"{top}/"):
            Path(folder).rmdir()
            folder = posixpath.dirname(folder)


def names_below(folder: str) -> list[str]:
    """Returns the relative path of every file below a folder, except for drafts."""
    root = folder.removeprefix("s3://")
    return [file.removeprefix(f"{root}/") for file in _details_below(folder) if f"/{_DRAFT_PREFIX}" not in file]


def _details_below(folder: str) -> dict[str, dict[str, Any]]:
    """Returns fsspec's details of every file below a folder, by its full path without `s3://`."""
    with storage_errors(folder):
        return filesystem(folder).find(folder, detail=True)


def sizes_below(folder: str) -> dict[str, int | None]:
    """Returns the size of every file below a folder, by relative path. Links are followed; a broken one has None."""
    if is_remote(folder):
        root = folder.removeprefix("s3://")
        details = _details_below(folder)
        return {key.removeprefix(f"{root}/"): info["size"] for key, info in details.items() if not key.endswith("/")}
    return dict(_local_sizes(Path(folder), "", ()))


def _local_sizes(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, int | None]]:
    """Yields each file's relative path and size. A link back to one of the `ancestors` is skipped, as it would loop."""
    real = folder.resolve()
    if real in ancestors:
        return
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _local_sizes(entry, f"{prefix}{entry.name}/", (*ancestors, real))
        else:
            yield prefix + entry.name, entry.stat().st_size if entry.exists() else None


def copy_folder(source: str, target: str) -> None:
    """Copies every file below a folder."""
    for name in names_below(source):
        copy_file(f"{source}/{name}", f"{target}/{name}")


def json_bytes(value: Any) -> bytes:
    """Encodes plain values as readable JSON."""
    return json.dumps(value, indent=1).encode()


def write_json(uri: str, value: Any) -> None:
    """Writes plain values as readable JSON."""
    write_bytes(uri, json_bytes(value))


def read_json(uri: str) -> Any:
    """Reads a JSON file, or returns None if it is absent or was cut short."""
    try:
        return json.loads(read_bytes(uri))
    except (FileNotFoundError, ValueError):
        return None


def write_arrays(uri: str, arrays: Arrays) -> None:
    """Writes named arrays as safetensors, a format that cannot hold code."""
    write_bytes(uri, safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()}))


def read_arrays(uri: str) -> Arrays | None:
    """Reads the arrays that `write_arrays` wrote, or returns None if the file is absent or was cut short."""
    try:
        return safetensors.numpy.load(read_bytes(uri))
    except (FileNotFoundError, SafetensorError):
        return None


def json_array(value: Any) -> np.ndarray:
    """Encodes plain values as JSON in a uint8 array, so that they can be stored among other arrays."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def from_json_array(array: np.ndarray) -> Any:
    """Decodes an array that `json_array` made."""
    return json.loads(array.tobytes())


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Puts arrays under a prefix, so that several groups can share a file."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def unprefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Returns the arrays that `prefixed` put under a prefix, with their original names."""
    return {name.removeprefix(f"{prefix}/"): array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def identity(uri: str) -> tuple[str, int, str]:
    """Returns a source file's URI, size in bytes, and ETag or modification time, which change when the file does."""
    try:
        if is_remote(uri):
            with storage_errors(uri):
                info = filesystem(uri).info(uri)
            return uri, info["size"], info.get("ETag", "")
        status = Path(uri).stat()
    except FileNotFoundError:
        raise SourceError(
            f"there is no {posixpath.basename(uri)}. Correct the path; a relative one starts at the cohort's folder."
        ) from None
    return uri, status.st_size, str(status.st_mtime_ns)


def identities_below(folder: str) -> dict[str, tuple[str, int, str]]:
    """Returns the `identity` of every object below an S3 prefix, from one listing instead of a request each."""
    details = _details_below(folder)
    return {f"s3://{key}": (f"s3://{key}", info["size"], info.get("ETag", "")) for key, info in details.items()}


def key_of(*parts: Any) -> str:
    """Returns a short hash of plain values, as a cache key for whatever they determine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def hashed(text: str) -> int:
    """Returns a 64-bit hash of an id or a category, for use where the text itself must not be stored."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)
