"""Local OCR of one page image."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from raypath.reports.document import Box, Line, Page
from raypath.reports.options import TextOptions
from raypath.reports.reading.drawn_boxes import DrawnBox, find_blanks, find_boxes, without_boxes

MAX_SIDE_PX = 2400  # an A4 page at 200 dpi; more pixels read no better
_DETECTION_SHRINK = 2  # finding lines needs fewer pixels than reading them
_MIN_DETECTION_SIDE_PX = 512
_MARK_CONTRAST = 24  # grey levels
_MAX_BLANK_MARKED_SHARE = 0.01
_PROBE_LINES = 5
_SURE_CONFIDENCE = 0.95


def read_scan(grey: np.ndarray, options: TextOptions, earlier: Page | None = None) -> Page:
    """Reads a page with its tick boxes. If it has none, what OCR gave for it `earlier` still holds."""
    tick_boxes = [] if options.is_legacy else [*find_boxes(grey), *find_blanks(grey)]
    if tick_boxes:
        return read_page(without_boxes(grey, tick_boxes), tick_boxes)
    return earlier if earlier and earlier.method == "ocr" else read_page(grey)


def read_page(grey: np.ndarray, tick_boxes: Sequence[DrawnBox] = ()) -> Page:
    """Reads a uint8 page of shape (height, width), whichever way up it lies, and adds the boxes that were on it."""
    centres = np.array([box.centre for box in tick_boxes]).reshape(-1, 2)
    sides = np.array([box.side for box in tick_boxes])
    corners = _find_lines(grey)
    if _lies_sideways(corners):
        centres = np.column_stack([centres[:, 1], grey.shape[1] - centres[:, 0]])
        grey = np.rot90(grey)
        corners = _find_lines(grey)
    if tick_boxes:
        corners = np.array([piece for line in corners for piece in _cut_at_boxes(line, centres, sides)])
    if not len(corners):
        # Marks in which no line can be found make a page illegible, not blank.
        is_marked = np.mean(np.abs(grey - np.median(grey)) > _MARK_CONTRAST) > _MAX_BLANK_MARKED_SHARE
        return Page((Line("", Box(0, 0, 1, 1), confidence=0),) if is_marked else (), "ocr")
    crops = [_crop(grey, line) for line in corners]
    if _is_upside_down(crops):
        crops = [np.rot90(crop, 2) for crop in crops]
        corners = np.roll(grey.shape[::-1] - corners, 2, axis=1)
        centres = grey.shape[::-1] - centres
    readings = _recognise(crops)
    if tick_boxes:
        readings += [(box.sign, 1.0) for box in tick_boxes]
        corners = np.concatenate([corners, _as_lines(centres, sides, corners)])
    boxes, slants_deg = _straighten(corners, grey.shape)
    lines = (
        Line(text, box, round(confidence, 3), slant_deg)
        for (text, confidence), box, slant_deg in zip(readings, boxes, slants_deg, strict=True)
    )
    return Page(tuple(lines), "ocr")


def _cut_at_boxes(line: np.ndarray, centres: np.ndarray, sides: np.ndarray) -> list[np.ndarray]:
    """Cuts a line where tick boxes stood in it, so that each option is read by itself."""
    width, height = _sides_px(line)
    along, down = (line[1] - line[0]) / width, (line[3] - line[0]) / height
    xs, ys = (centres - line[0]) @ along, (centres - line[0]) @ down
    within = (ys > 0) & (ys < height) & (xs > 0) & (xs < width)
    if not within.any():
        return [line]
    starts = [0, *np.sort((xs + sides / 2)[within])]
    ends = [*np.sort((xs - sides / 2)[within]), width]
    return [
        line[[0, 0, 3, 3]] + np.outer([start, end, end, start], along)
        for start, end in zip(starts, ends, strict=True)
        if end - start > height / 2
    ]


def _as_lines(centres: np.ndarray, sides: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Gives tick boxes the corners of a line, with the height and the skew of the page's longest."""
    longest = lines[np.argmax(_sides_px(lines)[0])]
    along, down = longest[1] - longest[0], longest[3] - longest[0]
    across = np.outer([-0.5, 0.5, 0.5, -0.5], along / np.linalg.norm(along))
    return centres[:, None] + sides[:, None, None] * across + np.outer([-0.5, -0.5, 0.5, 0.5], down)


@functools.cache
def _engine() -> Any:
    # ONNX Runtime reports to its maker unless this is set before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import rapidocr

    # Given a path, RapidOCR never downloads a model.
    models = Path(rapidocr.__file__).parent / "models"
    return rapidocr.RapidOCR(
        params={
            "Global.log_level": "error",
            "Global.use_preprocess_img": False,
            "Global.use_vertical_padding": False,
            "EngineConfig.onnxruntime.intra_op_num_threads": 1,
            "EngineConfig.onnxruntime.inter_op_num_threads": 1,
            "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
            "Det.model_path": str(models / "PP-OCRv6_det_small.onnx"),
            "Det.limit_type": "max",
            "Det.limit_side_len": MAX_SIDE_PX,
            "Rec.model_path": str(models / "PP-OCRv6_rec_small.onnx"),
            "Rec.rec_batch_num": 1,  # on one core, a batch only adds padding
        }
    )


def _find_lines(grey: np.ndarray) -> np.ndarray:
    """Returns the x, y corners of each line, clockwise from the top left, with shape (lines, 4, 2)."""
    scale = min(1.0, max(1 / _DETECTION_SHRINK, _MIN_DETECTION_SIDE_PX / max(grey.shape)))
    size = np.maximum(1, np.round(np.array(grey.shape[::-1]) * scale / 32)).astype(int) * 32  # the network's stride
    small = cv2.resize(grey, size.tolist(), interpolation=cv2.INTER_AREA)
    detected = _engine()(cv2.cvtColor(small, cv2.COLOR_GRAY2BGR), use_det=True, use_cls=False, use_rec=False)
    return np.empty((0, 4, 2)) if detected.boxes is None else detected.boxes * (grey.shape[::-1] / size)


def _sides_px(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    top_left, top_right, _, bottom_left = np.moveaxis(corners, -2, 0)
    return np.linalg.norm(top_right - top_left, axis=-1), np.linalg.norm(bottom_left - top_left, axis=-1)


def _lies_sideways(corners: np.ndarray) -> bool:
    widths, heights = _sides_px(corners)
    return bool(heights.sum() > widths.sum())


def _crop(grey: np.ndarray, corners: np.ndarray) -> np.ndarray:
    width, height = (max(1, round(float(side))) for side in _sides_px(corners))
    upright = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    matrix = cv2.getPerspectiveTransform(corners.astype(np.float32), upright)
    return cv2.warpPerspective(grey, matrix, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def _recognise(crops: list[np.ndarray]) -> list[tuple[str, float]]:
    result = _engine().recognize_txt([cv2.cvtColor(crop, cv2.COLOR_GRAY2BGR) for crop in crops])
    return [(text.strip(), float(score)) for text, score in zip(result.txts, result.scores, strict=True)]


def _is_upside_down(crops: list[np.ndarray]) -> bool:
    """Whether the starts of the longest lines read better when turned over.

    The engine's test, line by line, flips upright lines.
    """
    longest = sorted(crops, key=lambda crop: crop.shape[0] / crop.shape[1])[:_PROBE_LINES]
    probes = [crop[:, : 7 * crop.shape[0]] for crop in longest]
    as_found = np.mean([confidence for _, confidence in _recognise(probes)])
    if as_found >= _SURE_CONFIDENCE:
        return False
    return bool(np.mean([confidence for _, confidence in _recognise([np.rot90(p, 2) for p in probes])]) > as_found)


def _straighten(corners: np.ndarray, shape: tuple[int, ...]) -> tuple[list[Box], list[float]]:
    """Undoes the page's skew, so that the cells of a row are level. Returns each line's box and remaining slant."""
    widths, heights = _sides_px(corners)
    along = corners[:, 1] - corners[:, 0]
    angles = np.arctan2(along[:, 1], along[:, 0])
    skew = np.quantile(angles, 0.5, weights=widths, method="inverted_cdf")
    size = np.array(shape[::-1])
    rotation = np.array([(np.cos(skew), -np.sin(skew)), (np.sin(skew), np.cos(skew))])
    centres = (corners.mean(axis=1) - size / 2) @ rotation + size / 2
    halves = np.column_stack([widths, heights]) / 2
    edges = np.hstack([(centres - halves) / size, (centres + halves) / size])
    return [Box(*box) for box in edges.round(4).tolist()], np.degrees(angles - skew).round(1).tolist()
