"""`kind: slide`. A slide is planned once, then its blocks of tiles are read and encoded wherever there is room."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raypath.encoders.catalogue import ENCODING_VERSION
from raypath.encoders.spec import Encoder
from raypath.errors import InputError, SourceError
from raypath.inputs.base import Failure, FileRecipe, Order, Source, Workload, fails_alone, whole_groups
from raypath.inputs.slide_identities import files_of, identities_of, require_unchanged
from raypath.inputs.slide_plans import StoredPlan, plan_once
from raypath.inputs.spread import Spread
from raypath.slides.drawn_regions import is_drawing, read_regions
from raypath.slides.names import slide_name
from raypath.slides.opening import open_slide
from raypath.slides.options import RESAMPLING_FILTER, TILING_VERSION, Tiling
from raypath.slides.places import NeedsCopyError
from raypath.slides.tiles import Tiles, read_tiles
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest, StoredBag
from raypath.storage.ranges import Identity
from raypath.study.input_settings import SlideInput
from raypath.study.tables import Table

if TYPE_CHECKING:
    from raypath.encoders.images import TileEncoder

# ResNet-18 in fp32 on one core, and its float16 features with a box each.
_TILES_PER_CORE_SECOND = 15
_BYTES_PER_TILE = 512 * 2 + 32
# JPEG tiles of tissue at 20×. A finer scan has fewer mm² in as many bytes.
_FILE_BYTES_PER_MM2 = 600_000


@dataclass(frozen=True)
class _Block:
    folder: str
    source: Source
    identity: str
    number: int
    cells: np.ndarray


@dataclass(frozen=True)
class _Part:
    """A block that is stored: its tiles' boxes, its features' width, the tiles it left out and those in bf16."""

    folder: str
    number: int
    boxes: np.ndarray
    width: int
    counts: dict[str, int]


@dataclass(frozen=True)
class _Pixels:
    folder: str
    number: int
    tiles: Tiles


@dataclass(frozen=True)
class _Slide:
    """A slide whose parts are all stored."""

    folder: str
    plan: StoredPlan
    parts: list[_Part]


class SlideRecipe(FileRecipe, frozen=True):
    """Slides to bags of tile features."""

    settings: SlideInput
    encoder: Encoder

    def sources(self, table: Table, patients: Sequence[str]) -> list[Source | None]:
        mpp_column, mask_column = self.settings.mpp_column or table.find("mpp"), self.settings.mask_column
        paths = table.paths(self.settings.column)
        mpps = table.numbers(mpp_column) if mpp_column else [math.nan] * len(paths)
        masks = table.paths(mask_column) if mask_column else [""] * len(paths)
        _refuse_namesakes(table, paths)
        return [
            Source(patient, path, None if math.isnan(mpp) else mpp, mask or None) if path else None
            for patient, path, mpp, mask in zip(patients, paths, mpps, masks, strict=True)
        ]

    def files_of(self, source: Source) -> list[str]:
        return files_of(source)

    def identities(self, source: Source) -> list[Identity]:
        return identities_of(source)

    def shaping(self) -> list:
        encoding = [ENCODING_VERSION, self.encoder.revision, self.settings.precision, *self.encoder.tile_shaping()]
        return [self._tiling_key(), *encoding]

    def accepts(self, manifest: Manifest) -> bool:
        return manifest.details["corrupt_share"] <= self.settings.max_corrupt

    def inspect(self, source: Source) -> Workload:
        try:
            with open_slide(source.uri, mpp=source.mpp, headers_only=True) as slide:
                tiles = len(slide.grid(self.settings).cells())
                if source.mask and is_drawing(source.mask):
                    read_regions(source.mask, slide.bounds_px, self.settings.mask_origin)
        except NeedsCopyError as unread:
            tile_mm2 = (self.settings.tile * self.settings.mpp / 1000) ** 2
            tiles = math.ceil(sum(size_bytes for _, size_bytes, _ in unread.parts) / _FILE_BYTES_PER_MM2 / tile_mm2)
        return Workload(tiles=tiles, core_seconds=tiles / _TILES_PER_CORE_SECOND, disk_bytes=tiles * _BYTES_PER_TILE)

    def make(self, name: str, orders: Sequence[Order], spread: Spread) -> Iterator[StoredBag | Failure]:
        plans: dict[str, StoredPlan] = {}
        blocks: list[_Block] = []
        for plan in spread.map(f"{name}: finding tissue", orders, self._plan):
            if isinstance(plan, Failure):
                yield plan
            elif not plan.blocks:
                yield self._publish(_Slide(plan.order.folder, plan, []))
            else:
                order = plan.order
                plans[order.folder] = plan
                blocks += [
                    _Block(order.folder, order.source, order.identity, *block) for block in enumerate(plan.blocks)
                ]

        parts = spread.encode(f"{name}: encoding tiles", blocks, self._read, self._start_encoder)
        for group in whole_groups(parts, Counter(block.folder for block in blocks)):
            if isinstance(group, Failure):
                yield group
            else:
                yield self._publish(_Slide(group[0].folder, plans.pop(group[0].folder), group))

    def _tiling_key(self) -> str:
        tiling = self.settings.model_dump(include={*Tiling.model_fields, "mask_origin"} - {"max_corrupt"})
        return files.key_of(TILING_VERSION, RESAMPLING_FILTER, tiling)

    @fails_alone
    def _plan(self, order: Order) -> StoredPlan:
        uri = f"{order.store}/cache/plans/{files.key_of(order.identity, self._tiling_key())}"
        return plan_once(order, self.settings, uri)

    @fails_alone
    def _read(self, block: _Block) -> _Pixels | _Part:
        # A part that an earlier run left is kept, unless it met damage that may since have been mended.
        if (stored := bags.read_part(block.folder, block.number)) and not stored[1]["corrupt"]:
            bag, counts = stored
            return _Part(block.folder, block.number, bag.records["box"], bag.features.shape[1], counts)
        with open_slide(block.source.uri, mpp=block.source.mpp) as slide:
            require_unchanged(block.source, block.identity)
            return _Pixels(block.folder, block.number, read_tiles(slide, self.settings, block.cells))

    def _start_encoder(self, device: str) -> "partial[_Part | Failure]":
        from raypath.encoders.images import TileEncoder

        return partial(_encode, TileEncoder.load(self.encoder, device, self.settings.precision))

    @fails_alone
    def _publish(self, slide: _Slide) -> StoredBag:
        plan = slide.plan
        boxes = np.concatenate([np.zeros((0, 4), np.int64), *(part.boxes for part in slide.parts)])
        removed = Counter(plan.details["removed"])
        for part in slide.parts:
            removed.update(part.counts)
        details: dict[str, Any] = plan.details | {"tiles_in_bf16": removed.pop("bf16", 0), "removed": dict(removed)}
        details["corrupt_share"] = removed["corrupt"] / max(1, sum(map(len, plan.blocks)))
        if details["corrupt_share"] > self.settings.max_corrupt:
            raise SourceError(
                f"{details['corrupt_share']:.1%} of its tiles are damaged. Copy it again, or raise max_corrupt."
            )
        thumbnail = f"thumbnails/{slide_name(plan.order.source.uri)}.{slide.folder[-8:]}.jpg"
        files.write_bytes(f"{plan.order.store}/{thumbnail}", plan.thumbnail(boxes))
        manifest = Manifest(
            source=plan.order.source.uri,
            status="done" if len(boxes) else "excluded",
            reason="" if len(boxes) else f"no_tissue: {_what_removed_all(removed)}",
            instances=len(boxes),
            width=max((part.width for part in slide.parts), default=0),
            parts=len(slide.parts),
            digest=details.pop("digest"),
            details=details | {"thumbnail": thumbnail},
        )
        return bags.publish(slide.folder, manifest)


@fails_alone
def _encode(encoder: "TileEncoder", block: _Pixels | _Part) -> _Part:
    if isinstance(block, _Part):
        return block
    tiles = block.tiles
    features = encoder(tiles.pixels) if tiles.pixels else np.zeros((0, 0), np.float16)
    counts = tiles.removed | {"bf16": len(features) * (encoder.precision == "bf16")}
    bags.write_part(block.folder, block.number, Bag(features, {"box": tiles.boxes}), counts)
    return _Part(block.folder, block.number, tiles.boxes, features.shape[1], counts)


def _what_removed_all(removed: Counter[str]) -> str:
    causes = [f"{name} removed {count}" for name, count in removed.most_common() if count]
    return f"of {removed.total()} tiles, {', '.join(causes)}" if causes else "the slide is smaller than one tile"


def _refuse_namesakes(table: Table, paths: list[str]) -> None:
    """Two files of one name in one folder are nearly always one slide in two formats."""
    first: dict[tuple[str, str], str] = {}
    problems = [
        f"{table.at(row)}: {path} and {other} are both the slide '{slide_name(path)}'. List one, or rename one."
        for row, path in enumerate(paths)
        if path and (other := first.setdefault((path.rpartition("/")[0], slide_name(path)), path)) != path
    ]
    if problems:
        raise InputError(*problems)
