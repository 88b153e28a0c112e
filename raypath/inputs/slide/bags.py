"""Slides to bags. Each is planned once, then its blocks are read once, and encoded by every encoder that wants them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raypath.encoders.spec import Encoder
from raypath.errors import SourceError
from raypath.inputs.base import BagRequest, Failure, fails_alone, whole_groups
from raypath.inputs.executor import Executor
from raypath.inputs.slide.identities import require_unchanged
from raypath.inputs.slide.plans import StoredPlan, plan_once
from raypath.slides.contact_sheet import draw_contact_sheet
from raypath.slides.names import slide_name
from raypath.slides.opening import open_slide
from raypath.slides.options import RESAMPLING_FILTER, TILING_VERSION, Tiling
from raypath.slides.tiles import Tiles, read_tiles
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest, StoredBag
from raypath.study.input_settings import SlideInput

if TYPE_CHECKING:
    from raypath.encoders.images import TileEncoder

# A GPU's job runs on across blocks and slides, so that only its last batch is short.
_TILES_PER_GPU_JOB = 512
# While the GPU computes one job, another thread unpacks the next or stores the last.
_THREADS_PER_GPU = 2
# About the weights of the largest encoder alone.
_TEAM_BYTES = 4e9
# Tiling version 1 had none of these settings. Models that were saved then have these values, and keep their bags.
_FIRST_TILING = {"tissue": "h_and_e", "min_focus": 0, "scenes": "first"}

# A job reads its block's cells from the stored plan, so the driver holds nothing for each tile.
_recent_plan = lru_cache(4)(plan_once)


@dataclass(frozen=True)
class EncoderRequest:
    """The bags that one input lacks."""

    settings: SlideInput
    encoder: Encoder
    requests: Sequence[BagRequest]


@dataclass(frozen=True)
class _Slide:
    """A slide with its bag's folder in each wish, by number. It goes by the first of those, which is its order's."""

    request: BagRequest
    folders: dict[int, str]

    @property
    def folder(self) -> str:
        return self.request.folder


@dataclass(frozen=True)
class _Planned:
    plan: StoredPlan
    block_sizes: list[int]

    @property
    def folder(self) -> str:
        return self.plan.request.folder


@dataclass(frozen=True)
class _Part:
    """A block that is stored: its tiles' boxes, its features' width, the tiles it left out and those in bf16."""

    boxes: np.ndarray
    width: int
    counts: dict[str, int]


@dataclass(frozen=True)
class _Block:
    """A block on its way: with `parts` for the wishes that are settled, and `tiles` while others are not."""

    slide: _Slide
    number: int
    parts: dict[int, _Part | Failure]
    tiles: Tiles | None = None
    scene: int = 0

    @property
    def folder(self) -> str:
        return self.slide.folder


@dataclass(frozen=True)
class _Whole:
    """A bag whose parts are all stored."""

    folder: str
    planned: _Planned
    parts: list[_Part]


def tiling_key(settings: SlideInput) -> str:
    """Inputs with the same key cut the same tiles from a slide."""
    tiling = settings.model_dump(include={*Tiling.model_fields, "mask_origin", "scenes"} - {"max_corrupt"})
    if _FIRST_TILING.items() <= tiling.items():
        return files.key_of(1, RESAMPLING_FILTER, {name: tiling[name] for name in tiling.keys() - _FIRST_TILING})
    return files.key_of(TILING_VERSION, RESAMPLING_FILTER, tiling)


def sharing_a_decode(wishes: Mapping[str, EncoderRequest]) -> list[list[str]]:
    """Teams of inputs that cut the same tiles, and whose encoders fit in one worker."""

    @cache
    def weights_bytes(name: str) -> int:
        return wishes[name].encoder.size_bytes()

    teams: list[list[str]] = []
    for name, wish in wishes.items():
        alike = (team for team in teams if tiling_key(wishes[team[0]].settings) == tiling_key(wish.settings))
        if team := next((team for team in alike if sum(map(weights_bytes, [*team, name])) <= _TEAM_BYTES), None):
            team.append(name)
        else:
            teams.append([name])
    return teams


def make_slide_bags(name: str, wishes: Sequence[EncoderRequest], executor: Executor) -> Iterator[StoredBag | Failure]:
    """Publishes each order's bag as soon as it is whole, or says why it could not. The wishes share a tiling."""
    by_identity: dict[str, _Slide] = {}
    for number, wish in enumerate(wishes):
        for request in wish.requests:
            folders = by_identity.setdefault(request.identity, _Slide(request, {})).folders
            if request.folder not in folders.values():
                folders[number] = request.folder
    slides, settings = {slide.folder: slide for slide in by_identity.values()}, wishes[0].settings

    def outcomes(slide: _Slide, blocks: Sequence[_Block] | Failure) -> Iterator[StoredBag | Failure]:
        planned = plans.pop(slide.folder, None)
        for number, folder in slide.folders.items():
            parts = [blocks] if isinstance(blocks, Failure) else [block.parts[number] for block in blocks]
            stored = [part for part in parts if isinstance(part, _Part)]
            if planned and len(stored) == len(parts):
                yield _publish(wishes[number].settings, _Whole(folder, planned, stored))
            else:
                yield Failure(folder, next(part.reason for part in parts if isinstance(part, Failure)))

    plans: dict[str, _Planned] = {}
    requests = [slide.request for slide in slides.values()]
    for found in executor.map(f"{name}: finding tissue", requests, partial(_plan, settings)):
        if isinstance(found, Failure):
            yield from outcomes(slides[found.folder], found)
            continue
        plans[found.folder] = found
        if not found.block_sizes:
            yield from outcomes(slides[found.folder], [])

    tiles_per_job = _TILES_PER_GPU_JOB if plans and executor.has_gpus() else 1
    jobs = _jobs([(slide, plans[folder]) for folder, slide in slides.items() if folder in plans], tiles_per_job)
    start = partial(_start_encoders, [replace(wish, requests=()) for wish in wishes])
    done = executor.encode(f"{name}: encoding tiles", jobs, partial(_read_all, settings), start, _THREADS_PER_GPU)
    expected = {folder: len(planned.block_sizes) for folder, planned in plans.items()}
    for group in whole_groups((block for job in done for block in job), expected):
        yield from outcomes(slides[group.folder if isinstance(group, Failure) else group[0].folder], group)


def _jobs(slides: Sequence[tuple[_Slide, _Planned]], least_tiles: int) -> list[list[_Block]]:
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
def _plan(settings: SlideInput, request: BagRequest) -> _Planned:
    plan = plan_once(request, settings, _plan_uri(settings, request))
    return _Planned(replace(plan, blocks=[]), list(map(len, plan.blocks)))


def _read_all(settings: SlideInput, blocks: Sequence[_Block]) -> list[_Block | Failure]:
    return [_read(settings, block) for block in blocks]


@fails_alone
def _read(settings: SlideInput, block: _Block) -> _Block:
    request, parts = block.slide.request, dict(block.parts)
    for number, folder in block.slide.folders.items():
        # A part that an earlier run left is kept, unless it met damage that may since have been mended.
        if (stored := bags.read_part(folder, block.number)) and not stored[1]["corrupt"]:
            parts[number] = _Part(stored[0].records["box"], stored[0].features.shape[1], stored[1])
    if len(parts) == len(block.slide.folders):
        return replace(block, parts=parts)
    cells = _recent_plan(request, settings, _plan_uri(settings, request)).blocks[block.number]
    with open_slide(request.source.uri, mpp=request.source.mpp, scene=block.scene) as slide:
        require_unchanged(request.source, request.identity)
        return replace(block, parts=parts, tiles=read_tiles(slide, settings, cells))


def _start_encoders(wishes: Sequence[EncoderRequest], device: str) -> "partial[list[_Block | Failure]]":
    from raypath.encoders.images import TileEncoder

    return partial(_encode_all, [TileEncoder.load(wish.encoder, device, wish.settings.precision) for wish in wishes])


def _encode_all(encoders: Sequence["TileEncoder"], blocks: list[_Block | Failure]) -> list[_Block | Failure]:
    for number, encoder in enumerate(encoders):
        waiting = [
            (block, block.tiles)
            for block in blocks
            if isinstance(block, _Block) and block.tiles and number in block.slide.folders.keys() - block.parts
        ]
        # It runs inside the first block's step, so that an error fails blocks and not the whole run.
        together = cache(partial(encoder.encode_groups, [tiles.pixels for _, tiles in waiting]))
        for position, (block, tiles) in enumerate(waiting):
            step = _Encoding(block.slide.folders[number], block.number, block.scene, tiles, together, position)
            block.parts[number] = _store(encoder, step)
    return [block if isinstance(block, Failure) else replace(block, tiles=None) for block in blocks]


@dataclass(frozen=True)
class _Encoding:
    folder: str
    number: int
    scene: int
    tiles: Tiles
    together: Callable[[], list[np.ndarray]]
    position: int


@fails_alone
def _store(encoder: "TileEncoder", step: _Encoding) -> _Part:
    tiles, features = step.tiles, np.zeros((0, 0), np.float16)
    if tiles.pixels:
        features = encoder.checked(step.together()[step.position], tiles.pixels)
    counts = tiles.removed | {"bf16": len(features) * (encoder.precision == "bf16")}
    records = {"box": tiles.boxes, "scene": np.full(len(tiles.boxes), step.scene, np.int32)}
    bags.write_part(step.folder, step.number, Bag(features, records), counts)
    return _Part(tiles.boxes, features.shape[1], counts)


@fails_alone
def _publish(settings: SlideInput, bag: _Whole) -> StoredBag:
    plan = bag.planned.plan
    instances = sum(len(part.boxes) for part in bag.parts)
    removed = Counter(plan.details["removed"])
    for part in bag.parts:
        removed.update(part.counts)
    details: dict[str, Any] = plan.details | {"tiles_in_bf16": removed.pop("bf16", 0), "removed": dict(removed)}
    details["corrupt_share"] = removed["corrupt"] / max(1, sum(bag.planned.block_sizes))
    if details["corrupt_share"] > settings.max_corrupt:
        raise SourceError(
            f"{details['corrupt_share']:.1%} of its tiles are damaged. Copy it again, or raise max_corrupt."
        )
    manifest = Manifest(
        source=plan.request.source.uri,
        status="done" if instances else "excluded",
        reason=_reason(plan, instances, removed),
        instances=instances,
        width=max((part.width for part in bag.parts), default=0),
        parts=len(bag.parts),
        digest=details.pop("digest"),
        details=details | _draw_thumbnails(bag),
    )
    return bags.publish(bag.folder, manifest)


def _draw_thumbnails(bag: _Whole) -> dict[str, Any]:
    """Stores the slide's thumbnail, and those of its scenes if it has several. Returns the details that name them."""
    plan, store = bag.planned.plan, bag.planned.plan.request.store
    stem = f"thumbnails/{slide_name(plan.request.source.uri)}.{bag.folder[-8:]}"
    scene_parts: list[list[np.ndarray]] = [[np.zeros((0, 4), np.int64)] for _ in plan.scenes]
    for scene, part in zip(plan.block_scenes, bag.parts, strict=True):
        scene_parts[scene].append(part.boxes)
    scene_boxes = [np.concatenate(parts) for parts in scene_parts]
    thumbnails = [plan.thumbnail(scene, boxes) for scene, boxes in enumerate(scene_boxes)]
    if len(thumbnails) == 1:
        files.write_bytes(f"{store}/{stem}.jpg", thumbnails[0])
        return {"thumbnail": f"{stem}.jpg"}
    scenes = []
    for scene, thumbnail in enumerate(thumbnails):
        path = f"{stem}/scene-{scene}.jpg"
        files.write_bytes(f"{store}/{path}", thumbnail)
        scenes.append(plan.scenes[scene] | {"instances": len(scene_boxes[scene]), "thumbnail": path})
    files.write_bytes(f"{store}/{stem}.jpg", draw_contact_sheet(thumbnails))
    return {"thumbnail": f"{stem}.jpg", "scenes": scenes}


def _reason(plan: StoredPlan, instances: int, removed: Counter[str]) -> str:
    """For the ledger: why a slide has no tiles, and whether scenes were left out."""
    reasons = [] if instances else [f"no_tissue: {_what_removed_all(removed)}"]
    if (scene_count := plan.details["scene_count"]) > len(plan.scenes):
        reasons.append(f"only the first of its {scene_count} scenes was tiled (scenes: first)")
    return "; ".join(reasons)


def _what_removed_all(removed: Counter[str]) -> str:
    causes = [f"{name} removed {count}" for name, count in removed.most_common() if count]
    return f"of {removed.total()} tiles, {', '.join(causes)}" if causes else "the slide is smaller than one tile"
