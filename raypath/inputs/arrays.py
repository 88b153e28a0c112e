"""The simplest input kind, which plugins build on: one method turns a file into an array of instances."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from raypath.errors import SourceError
from raypath.fingerprint import fingerprint
from raypath.inputs.base import BagRequest, Failure, FileRecipe, Source, fails_alone
from raypath.inputs.executor import Executor
from raypath.inputs.summary import Workload
from raypath.registry import INPUTS
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest, StoredBag
from raypath.study.input_choice import FileInput

ARRAYS_VERSION = 1


class ArrayRecipe(FileRecipe, frozen=True):
    """Turns files into bags of vectors. A subclass writes `read`, and declares `settings` if it has more keys."""

    settings: FileInput

    @abstractmethod
    def read(self, file: IO[bytes]) -> ArrayLike:
        """Returns a file's instances as (instances, width) numbers, or (width,) for one. Errors fail only this file."""

    def cache_key(self) -> list:
        plugin = INPUTS.find(self.settings.kind)
        assert plugin is not None
        code = fingerprint(replace(plugin, load=lambda: [type(self), type(self.settings)]))
        return [ARRAYS_VERSION, code, self.settings.model_dump(mode="json", exclude=set(self.settings.file_keys))]

    def inspect(self, source: Source) -> Workload:
        """Returns an empty workload, since the file's format is unknown."""
        return Workload()

    def make(self, name: str, requests: Sequence[BagRequest], executor: Executor) -> Iterator[StoredBag | Failure]:
        return executor.map(f"{name}: reading", requests, self._publish)

    @fails_alone
    def _publish(self, request: BagRequest) -> StoredBag:
        uri = request.source.uri
        with files.reading(uri) as file:
            features = np.array(self.read(file), np.float32, ndmin=2)
        if not features.size:
            reason = "no_instances: nothing was read from the file"
            return bags.publish(request.folder, Manifest(source=uri, status="excluded", reason=reason))
        reader = f"{type(self).__name__}.read"
        if features.ndim > 2:
            raise SourceError(f"{reader} gave the shape {features.shape}. Make it give (instances, width).")
        if not np.isfinite(features).all():
            raise SourceError(f"{reader} gave values that are NaN or infinite. Mend the file, or replace them there.")
        return bags.publish_single_part(request.folder, uri, Bag(features), {})
