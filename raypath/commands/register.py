"""`raypath register`: finds where one image or slide lies in another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import imagecodecs

from raypath.cytology.registration.overlay import overlay
from raypath.cytology.registration.overviews import Overview, rescaled, shrinks_for
from raypath.cytology.registration.rigid import MIN_CONFIDENCE, Alignment, align_images, align_overviews
from raypath.errors import InputError, Problems, SourceError, StorageError
from raypath.slides.scans import Scan, open_scan
from raypath.storage import files
from raypath.study.fields import output_folder

TRANSFORM, OVERLAY = "transform.json", "overlay.png"
_MAX_SCALE = 1000


def register(
    fixed: str,
    moving: str,
    out: str,
    scale: float | None = None,
    *,
    fixed_scene: int | None = None,
    moving_scene: int | None = None,
) -> Alignment:
    """Aligns the middle planes of two files, and writes the transform and an overlay even if they do not match.

    `scale` is moving pixels per fixed pixel. It overrides the files' pixel sizes; without either it is taken as 1.
    """
    if scale is not None and not 1 / _MAX_SCALE <= scale <= _MAX_SCALE:
        raise InputError(f"--scale {scale}: give moving pixels per fixed pixel, from {1 / _MAX_SCALE} to {_MAX_SCALE}.")
    paths = [files.resolve(path, str(Path.cwd())) for path in (fixed, moving)]
    transform_uri, overlay_uri = (f"{output_folder(str(out))}/{name}" for name in (TRANSFORM, OVERLAY))
    if overlay_uri in paths:
        raise InputError(f"{overlay_uri}: the overlay would overwrite it. Choose another --out.")
    with ExitStack() as stack:
        scans = []
        problems = Problems()
        scenes = {"--fixed-scene": fixed_scene, "--moving-scene": moving_scene}
        for path, (option, scene) in zip(paths, scenes.items(), strict=True):
            with problems.gathered(), _as_input_error(path):
                scans.append(stack.enter_context(open_scan(path, scene=scene, scene_setting=option)))
        problems.raise_any()
        scale, scale_source = _scale_and_source(scans[0], scans[1], scale)
        views = []
        for path, scan, shrink in zip(paths, scans, shrinks_for(scans[0], scans[1], scale), strict=True):
            with _as_input_error(path):
                views.append(Overview.of(scan, shrink))
        file_records = [
            {"file": path, "mpp": scan.mpp, "plane": view.plane, "planes": scan.planes}
            for path, scan, view in zip(paths, scans, views, strict=True)
        ]
    alignment = align_overviews(views[0], views[1], scale, align_images)
    overlay_pixels = overlay(
        views[0].pixels, views[1].pixels, rescaled(alignment.matrix, views[0].shrink, views[1].shrink)
    )
    record = {
        "matrix": alignment.matrix.tolist(),
        **{name: getattr(alignment, name) for name in ("score", "ok", "confidence", "angle_deg", "mirrored", "scale")},
        "matched_by": alignment.matched_by if alignment.ok else None,
        "error_px": alignment.error_px,
        "initial_scale": scale,
        "scale_source": scale_source,
        "fixed": file_records[0],
        "moving": file_records[1],
        "message": "" if alignment.ok else _refusal(alignment, scale, scale_source),
    }
    with _as_input_error(out):
        files.write_bytes(overlay_uri, bytes(imagecodecs.png_encode(overlay_pixels)))
        files.write_json(transform_uri, record)
    return alignment


@contextmanager
def _as_input_error(path: str) -> Iterator[None]:
    """Turns a failure to read or write a file into an InputError that names the path."""
    try:
        yield
    except StorageError:
        raise
    except (SourceError, OSError) as error:
        raise InputError(f"{path}: {error}") from None


def _scale_and_source(fixed: Scan, moving: Scan, given: float | None) -> tuple[float, str]:
    """Returns the initial scale in moving pixels per fixed pixel, and where it came from."""
    if given is not None:
        return given, "--scale"
    if fixed.mpp and moving.mpp:
        return fixed.mpp / moving.mpp, "pixel sizes"
    return 1.0, "assumed"


def _refusal(alignment: Alignment, scale: float, scale_source: str) -> str:
    """Returns the message for images that did not match: the likely cause, and what to try."""
    cause = (
        f"The confidence is {alignment.confidence:.1f}, and {MIN_CONFIDENCE:g} is needed. Check that both show the "
        "same specimen, or sections near each other, and overlap by half. If one holds several sections, crop it to "
        "one."
        if alignment.score
        else "An image is blank, under 90 px a side, or under a sixteenth as wide as the other; crop the larger."
    )
    scale_advice = (
        "The files do not both state a pixel size, so they were taken to be equal; if they are not,"
        if scale_source == "assumed"
        else f"If the scale of {scale:.4g} is more than 3% off,"
    )
    return f"No match. {cause} {scale_advice} give --scale, in moving pixels per fixed pixel."
