"""Turns slides into bags. Each slide is planned once, and each block of tiles is read once for all its encoders."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from raypath.encoders.spec import Encoder
from raypath.inputs.base import BagRequest, Failure, fails_alone, whole_groups
from raypath.inputs.executor import Executor
from raypath.inputs.slide.identities import require_unchanged
from raypath.inputs.slide.plans import plan_once
from raypath.inputs.slide.publishing import CompleteBag, PlannedSlide, StoredPart, publish_bag
from raypath.slides.opening import open_slide
from raypath.slides.options import RESAMPLING_FILTER, TILING_VERSION, Tiling
from raypath.slides.tiles import Tiles, read_tiles
from raypath.storage import bags, files
from raypath.storage.bags import Bag, StoredBag
from raypath.study.input_settings import SlideInput

if TYPE_CHECKING:
    from raypath.encoders.images import TileEncoder

# A GPU's job runs on across blocks and slides, so that only its last batch is short.
_TILES_PER_GPU_JOB = 512
# While the GPU computes one job, another thread unpacks the next or stores the last.
_THREADS_PER_GPU = 2
# The limit for encoders that share a worker. It is about the size of the largest encoder alone.
_MAX_GROUP_WEIGHTS_BYTES = 4e9
# Tiling version 1 had none of these settings. Models that were saved then have these values, and keep their bags.
_FIRST_TILING = {"tissue": "h_and_e", "min_focus": 0, "scenes": "first"}

# A job reads its block's cells from the stored plan, so the driver holds nothing for each tile.
_recent_plan = lru_cache(4)(plan_once)


@dataclass(frozen=True)
class EncoderRequest:
    """One slide input's settings and encoder, with the bags that the input still needs."""

    settings: SlideInput
    encoder: Encoder
    requests: Sequence[BagRequest]


@dataclass(frozen=True)
class _Slide:
    """One slide to encode. `folders` maps each encoder's index to the folder that its bag is written to.

    The slide is identified by the first of those folders, which is that of `request`.
    """

    request: BagRequest
    folders: dict[int, str]

    @property
    def folder(self) -> str:
        return self.request.folder


@dataclass(frozen=True)
class _Block:
    """One block of a slide's tiles, as it passes from reading to encoding.

    `parts` has the result of each encoder that is done, by its index. `tiles` is set while any other is not.
    """

    slide: _Slide
    number: int
    parts: dict[int, StoredPart | Failure]
    tiles: Tiles | None = None
    scene: int = 0

    @property
    def folder(self) -> str:
        return self.slide.folder


def tiling_key(settings: SlideInput) -> str:
    """Returns a key of the tiling settings. Inputs with the same key cut the same tiles from a slide."""
    tiling = settings.model_dump(include={*Tiling.model_fields, "mask_origin", "scenes"} - {"max_corrupt"})
    if _FIRST_TILING.items() <= tiling.items():
        return files.key_of(1, RESAMPLING_FILTER, {name: tiling[name] for name in tiling.keys() - _FIRST_TILING})
    return files.key_of(TILING_VERSION, RESAMPLING_FILTER, tiling)


def groups_sharing_tiles(encoder_requests: Mapping[str, EncoderRequest]) -> list[list[str]]:
    """Groups the names of inputs that cut the same tiles, and whose encoders fit in one worker together."""

    @cache
    def weights_bytes(name: str) -> int:
        return encoder_requests[name].encoder.size_bytes()

    def can_join(group: list[str], name: str) -> bool:
        if tiling_key(encoder_requests[group[0]].settings) != tiling_key(encoder_requests[name].settings):
            return False
        return sum(map(weights_bytes, [*group, name])) <= _MAX_GROUP_WEIGHTS_BYTES

    groups: list[list[str]] = []
    for name in encoder_requests:
        for group in groups:
            if can_join(group, name):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def make_slide_bags(
    name: str, encoder_requests: Sequence[EncoderRequest], executor: Executor
) -> Iterator[StoredBag | Failure]:
    """Publishes and yields each requested bag as soon as it is complete, or yields its Failure.

    All the encoder requests must have the same tiling.
    """
    slides = _slides_by_folder(encoder_requests)
    settings = encoder_requests[0].settings
    plans: dict[str, PlannedSlide] = {}

    def outcomes(slide: _Slide, blocks: Sequence[_Block] | Failure) -> Iterator[StoredBag | Failure]:
        """Publishes the slide's bag for each encoder, or yields that bag's first failure."""
        planned = plans.pop(slide.folder, None)
        for number, folder in slide.folders.items():
            parts = [blocks] if isinstance(blocks, Failure) else [block.parts[number] for block in blocks]
            stored = [part for part in parts if isinstance(part, StoredPart)]
            if planned and len(stored) == len(parts):
                yield publish_bag(encoder_requests[number].settings, CompleteBag(folder, planned, stored))
            else:
                yield Failure(folder, next(part.reason for part in parts if isinstance(part, Failure)))

    requests = [slide.request for slide in slides.values()]
    for outcome in executor.map(f"{name}: finding tissue", requests, partial(_plan, settings)):
        if isinstance(outcome, Failure):
            yield from outcomes(slides[outcome.folder], outcome)
            continue
        plans[outcome.folder] = outcome
        if not outcome.block_sizes:
            yield from outcomes(slides[outcome.folder], [])

    tiles_per_job = _TILES_PER_GPU_JOB if plans and executor.has_gpus() else 1
    jobs = _group_into_jobs(
        [(slide, plans[folder]) for folder, slide in slides.items() if folder in plans], tiles_per_job
    )
    start = partial(_start_encoders, [replace(encoder_request, requests=()) for encoder_request in encoder_requests])
    done = executor.encode(f"{name}: encoding tiles", jobs, partial(_read_all, settings), start, _THREADS_PER_GPU)
    expected = {folder: len(planned.block_sizes) for folder, planned in plans.items()}
    for group in whole_groups((block for job in done for block in job), expected):
        yield from outcomes(slides[group.folder if isinstance(group, Failure) else group[0].folder], group)


def _slides_by_folder(encoder_requests: Sequence[EncoderRequest]) -> dict[str, _Slide]:
    """Merges the encoders' requests for the same slide, and returns each slide by its first bag's folder."""
    by_identity: dict[str, _Slide] = {}
    for number, encoder_request in enumerate(encoder_requests):
        for request in encoder_request.requests:
            folders = by_identity.setdefault(request.identity, _Slide(request, {})).folders
            if request.folder not in folders.values():
                folders[number] = request.folder
    return {slide.folder: slide for slide in by_identity.values()}


def _group_into_jobs(slides: Sequence[tuple[_Slide, PlannedSlide]], least_tiles: int) -> list[list[_Block]]:
    """Groups the slides' blocks, in order, into jobs of at least `least_tiles` tiles. The last may have fewer."""
    jobs: list[list[_Block]] = []
    tiles = least_tiles
    for slide, planned in slides:
        for number, size in enumerate(planned.block_sizes):
            if tiles >= least_tiles:
                jobs.append([])
                tiles = 0
            jobs[-1].append(_Block(slide, number, {}, scene=planned.plan.block_scenes[number]))
            tiles += size
    return jobs


def _plan_uri(settings: SlideInput, request: BagRequest) -> str:
    return f"{request.store}/cache/plans/{files.key_of(request.identity, tiling_key(settings))}"


@fails_alone
def _plan(settings: SlideInput, request: BagRequest) -> PlannedSlide:
    """Plans a slide's tiles or reads its cached plan, and keeps only the size of each block."""
    plan = plan_once(request, settings, _plan_uri(settings, request))
    return PlannedSlide(replace(plan, blocks=[]), list(map(len, plan.blocks)))


def _read_all(settings: SlideInput, blocks: Sequence[_Block]) -> list[_Block | Failure]:
    return [_read(settings, block) for block in blocks]


@fails_alone
def _read(settings: SlideInput, block: _Block) -> _Block:
    """Reads a block's tiles, unless every encoder's part of it is already stored."""
    request = block.slide.request
    parts = dict(block.parts)
    for number, folder in block.slide.folders.items():
        stored = bags.read_part(folder, block.number)
        if not stored:
            continue
        bag, counts = stored
        # An earlier run's part is kept, unless it had damaged tiles: the slide may have been mended since.
        if not counts["corrupt"]:
            parts[number] = StoredPart(bag.records["box"], bag.features.shape[1], counts)
    if len(parts) == len(block.slide.folders):
        return replace(block, parts=parts)
    cells = _recent_plan(request, settings, _plan_uri(settings, request)).blocks[block.number]
    with open_slide(request.source.uri, mpp=request.source.mpp, scene=block.scene) as slide:
        require_unchanged(request.source, request.identity)
        return replace(block, parts=parts, tiles=read_tiles(slide, settings, cells))


def _start_encoders(encoder_requests: Sequence[EncoderRequest], device: str) -> "partial[list[_Block | Failure]]":
    """Loads the encoders on a device, and returns the function that encodes one job with them."""
    from raypath.encoders.images import TileEncoder

    encoders = [TileEncoder.load(request.encoder, device, request.settings.precision) for request in encoder_requests]
    return partial(_encode_all, encoders)


def _encode_all(encoders: Sequence["TileEncoder"], blocks: list[_Block | Failure]) -> list[_Block | Failure]:
    """Encodes and stores a job's blocks with each encoder that still needs them. Returns them without pixels."""
    for number, encoder in enumerate(encoders):
        waiting = [
            (block, block.tiles)
            for block in blocks
            if isinstance(block, _Block) and block.tiles and number in block.slide.folders.keys() - block.parts
        ]
        # This is first called inside `_encode_and_store`, so that an error fails blocks and not the whole run.
        encode_job = cache(partial(encoder.encode_groups, [tiles.pixels for _, tiles in waiting]))
        for position, (block, tiles) in enumerate(waiting):
            step = _BlockEncoding(block.slide.folders[number], block.number, block.scene, tiles, encode_job, position)
            block.parts[number] = _encode_and_store(encoder, step)
    return [block if isinstance(block, Failure) else replace(block, tiles=None) for block in blocks]


@dataclass(frozen=True)
class _BlockEncoding:
    """One block for one encoder. `encode_job` gives the features of a job's blocks; this one's are at `position`."""

    folder: str
    number: int
    scene: int
    tiles: Tiles
    encode_job: Callable[[], list[np.ndarray]]
    position: int


@fails_alone
def _encode_and_store(encoder: "TileEncoder", step: _BlockEncoding) -> StoredPart:
    """Encodes one block, and stores its features as a part of the bag."""
    tiles = step.tiles
    features = np.zeros((0, 0), np.float16)
    if tiles.pixels:
        features = encoder.checked(step.encode_job()[step.position], tiles.pixels)
    counts = tiles.removed | {"bf16": len(features) if encoder.precision == "bf16" else 0}
    records = {"box": tiles.boxes, "scene": np.full(len(tiles.boxes), step.scene, np.int32)}
    bags.write_part(step.folder, step.number, Bag(features, records), counts)
    return StoredPart(tiles.boxes, features.shape[1], counts)
