"""A slide's tile plan, cached apart from its features so that another encoder does not look for tissue again."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from raypath.inputs.base import Order
from raypath.inputs.slide_identities import require_unchanged
from raypath.slides.opening import open_slide
from raypath.slides.planning import plan_tiles
from raypath.slides.scanner import read_scanner
from raypath.slides.thumbnail import draw_thumbnail
from raypath.storage import files
from raypath.storage.bags import digest_of
from raypath.study.input_settings import SlideInput


@dataclass(frozen=True)
class StoredPlan:
    """Each block's grid cells, and what the plan found out. The overview picture stays in storage."""

    order: Order
    uri: str
    blocks: list[np.ndarray]
    details: dict[str, Any]

    def thumbnail(self, boxes: np.ndarray) -> bytes:
        """A JPEG of the slide with these tiles marked."""
        jpeg = np.frombuffer(files.read_bytes(f"{self.uri}/overview.jpg"), np.uint8)
        return draw_thumbnail(
            np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)), tuple(self.details["size_px"]), boxes
        )


def plan_once(order: Order, settings: SlideInput, uri: str) -> StoredPlan:
    """The plan cached under `uri`, made first if it is not there whole."""
    details, arrays = files.read_json(f"{uri}/plan.json"), files.read_arrays(f"{uri}/cells.safetensors")
    if details is None or arrays is None:
        with open_slide(order.source.uri, mpp=order.source.mpp) as slide:
            plan = plan_tiles(slide, settings, mask_path=order.source.mask, mask_origin=settings.mask_origin)
            details = {
                "size_px": slide.size_px,
                "bounds_px": slide.bounds_px,
                "mpp": slide.mpp,
                "mpp_source": slide.mpp_source,
                "tile_mpp": float(
                    slide.grid(settings).boxes(np.zeros((1, 2), int))[0, 2] * slide.mpp_xy[0] / settings.tile
                ),
                "reader": slide.reader,
                "scanner": read_scanner(order.source.uri),
                "ink_fraction": plan.ink_fraction,
                "removed": plan.removed,
                "digest": digest_of(plan.overview.tobytes()),
            }
        require_unchanged(order.source, order.identity)
        by_block = np.argsort(plan.block, kind="stable")
        arrays = {"cells": plan.cells[by_block], "ends": np.bincount(plan.block).cumsum()}
        overview = cv2.imencode(".jpg", cv2.cvtColor(plan.overview, cv2.COLOR_RGB2BGR))[1]
        files.write_bytes(f"{uri}/overview.jpg", overview.tobytes())
        files.write_arrays(f"{uri}/cells.safetensors", arrays)
        files.write_json(f"{uri}/plan.json", details)
    return StoredPlan(order, uri, np.split(arrays["cells"], arrays["ends"])[:-1], details)
