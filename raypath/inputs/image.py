"""`kind: image`. Each file is one instance. Its augmented copies are a record, which only training looks at."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from raypath.encoders.catalogue import ENCODING_VERSION
from raypath.encoders.spec import Encoder
from raypath.errors import SourceError
from raypath.inputs.base import Failure, FileRecipe, Order, Source, Workload, fails_alone
from raypath.inputs.spread import Spread
from raypath.learning.image_variants import variant_of
from raypath.slides import photographs
from raypath.storage import bags, files
from raypath.storage.bags import Bag, StoredBag
from raypath.study.input_settings import ImageInput

if TYPE_CHECKING:
    from raypath.encoders.images import TileEncoder

DECODING_VERSION = 1
_IMAGES_PER_JOB = 8
_PIXELS_PER_CORE_SECOND = 5e5


@dataclass(frozen=True)
class _Decoded:
    """An image at the study's size, followed by its copies."""

    folder: str
    source: str
    digest: str
    pixels: list[np.ndarray]


class ImageRecipe(FileRecipe, frozen=True):
    """Images to bags of one feature vector."""

    settings: ImageInput
    encoder: Encoder

    def shaping(self) -> list:
        own, encoding = self.settings, [ENCODING_VERSION, self.encoder.revision, *self.encoder.tile_shaping()]
        return [DECODING_VERSION, own.size, own.copies, own.max_value, own.precision, *encoding]

    def inspect(self, source: Source) -> Workload:
        with photographs.opened(_content(source.uri)):
            pixels = self.settings.size[0] * self.settings.size[1]
        seconds = (1 + self.settings.copies) * pixels / _PIXELS_PER_CORE_SECOND
        return Workload(core_seconds=seconds, disk_bytes=3 * pixels)

    def make(self, name: str, orders: Sequence[Order], spread: Spread) -> Iterator[StoredBag | Failure]:
        jobs = [orders[first : first + _IMAGES_PER_JOB] for first in range(0, len(orders), _IMAGES_PER_JOB)]
        for outcomes in spread.encode(f"{name}: encoding images", jobs, self._read_all, self._start_encoder):
            yield from outcomes

    def _read_all(self, orders: Sequence[Order]) -> list[_Decoded | Failure]:
        return list(map(self._read, orders))

    @fails_alone
    def _read(self, order: Order) -> _Decoded:
        whole = photographs.decode(_content(order.source.uri), self.settings.max_value)
        pixels = np.asarray(Image.fromarray(whole).resize(self.settings.size[::-1], Image.Resampling.BICUBIC))
        files.write_arrays(bags.pixels_uri(order.folder), {"pixels": pixels})
        digest = photographs.pixel_digest(whole)
        rng = np.random.default_rng(abs(files.hashed(digest)))
        copies = [variant_of(pixels, rng) for _ in range(self.settings.copies)]
        return _Decoded(order.folder, order.source.uri, digest, [pixels, *copies])

    def _start_encoder(self, device: str) -> "partial[list[StoredBag | Failure]]":
        from raypath.encoders.images import TileEncoder

        return partial(_encode_all, TileEncoder.load(self.encoder, device, self.settings.precision))


def _content(uri: str) -> bytes:
    if files.identity(uri)[1] > photographs.MAX_FILE_BYTES:
        raise SourceError("it is over 1 GiB. Shrink it, or if it is a whole slide use kind: slide.")
    return files.read_bytes(uri)


def _encode_all(encoder: "TileEncoder", images: list[_Decoded | Failure]) -> list[StoredBag | Failure]:
    return [_encode(encoder, image) for image in images]


@fails_alone
def _encode(encoder: "TileEncoder", image: _Decoded) -> StoredBag:
    features = encoder(image.pixels)
    bag = Bag(features[:1], {"copies": features[None, 1:]})
    return bags.publish_whole(image.folder, image.source, bag, {}, image.digest)
