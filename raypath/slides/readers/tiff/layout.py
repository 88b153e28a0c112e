"""Which page of a TIFF holds each level, focal plane and channel of one scene."""

import numpy as np
from tifffile import TiffFile

from raypath.errors import SourceError
from raypath.slides.readers.base import Choice
from raypath.slides.readers.tiff.colours import has_plain_samples
from raypath.slides.readers.tiff.contents import describe, plane_depths_um
from raypath.slides.readers.tiff.images import SAVE_AS_OME, TiffImage
from raypath.slides.readers.tiff.reader import SceneLayout
from raypath.slides.readers.tiff.scenes import scenes_of


def chosen_scene(tiff: TiffFile, choice: Choice) -> tuple[TiffImage, int]:
    """Returns the scene that the user chose, and how many scenes the file has."""
    scenes = scenes_of(tiff)
    summaries = [f"{scene.name} {scene.size_px[0]:,} × {scene.size_px[1]:,} px".strip() for scene in scenes]
    scene = scenes[choice.scene_among(summaries)]
    if scene.problem:
        raise SourceError(scene.problem)
    if scene.first.imagedepth > 1:
        raise SourceError(f"it keeps {scene.first.imagedepth} focal planes in one page. {SAVE_AS_OME}")
    return scene, len(scenes)


def layout_of(scene: TiffImage, choice: Choice, scene_count: int) -> SceneLayout:
    """Returns the pages of a scene that has plain samples, with its planes in the order of their depths."""
    times, planes, _ = scene.page_counts
    time = choice.time_among(times)
    depths_um = plane_depths_um(scene.first.parent, scene.ome_pixels, planes)
    order = np.argsort(depths_um or range(planes))
    levels = [scene, *filter(has_plain_samples, scene.levels)]
    contents, channel_order = describe(scene, depths_um)
    pages = [[level.pages[time][plane] for plane in order] for level in levels]
    return SceneLayout(pages, contents, scene.mpp_xy, scene_count, channel_order)
