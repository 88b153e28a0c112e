"""Which images of a file are scenes, levels and photographs, for slides and scans alike."""

import struct

import numpy as np
import pytest
import tifffile
from openslide import OpenSlide

from raypath.errors import SourceError
from raypath.slides.opening import open_slide
from raypath.slides.options import Tiling
from raypath.slides.scans import open_scan
from tests.slides.scan_files import shrunk, write_czi
from tests.slides.support import all_tiles, glass, texture

LARGE, OTHER = texture(512, 512), texture(512, 512, seed=1)
SMALL = texture(256, 256, seed=2)
TILED = {"tile": (128, 128)}


def scenes_in(path, mpp=None):
    """Each scene's pixels, pixel size and level factors, which a slide and a scan must agree on."""
    with open_slide(str(path), mpp=mpp) as first:
        count = first.scene_count
    found = []
    for index in range(count):
        with open_slide(str(path), mpp=mpp, scene=index) as slide, open_scan(path, mpp, scene=index) as scan:
            assert (slide.scene, slide.scene_count, scan.backend.scene_count) == (index, count, count)
            assert (slide.size_px, slide.mpp, slide.backend.levels) == (scan.size_px, scan.mpp, scan.backend.levels)
            pixels, tiles = scan.overview(0, 1), all_tiles(slide, Tiling(mpp=slide.mpp, tile=64).unfiltered())
            for tile, (x, y, width, height) in zip(tiles.pixels, tiles.boxes, strict=True):
                assert np.array_equal(tile, pixels[y : y + height, x : x + width])
            found.append((pixels, slide.mpp, [level.downsample[0] for level in slide.backend.levels]))
    return found


def assert_scenes(path, *scenes, mpp=None):
    found = scenes_in(path, mpp)
    assert [each[1:] for each in found] == [(pytest.approx(mpp), factors) for _, mpp, factors in scenes]
    assert all(np.array_equal(ours[0], truth[0]) for ours, truth in zip(found, scenes, strict=True))


def ome(mpp=None, name=None):
    stated = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp, "Name": name}
    return {"metadata": {key: value for key, value in stated.items() if value}}


def tags(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter", "metadata": None}


def write(path, *images):
    with tifffile.TiffWriter(path) as tiff:
        for pixels, options in images:
            tiff.write(pixels, **TILED | options)
    return path


@pytest.mark.parametrize(("name", "header"), [("a.ome.tif", ome), ("a.tif", tags)])
@pytest.mark.parametrize("small_mpp", [0.5, 1])
def test_smaller_scene_of_the_same_shape_is_no_level(tmp_path, name, header, small_mpp):
    path = write(tmp_path / name, (LARGE, header(0.5)), (SMALL, header(small_mpp)))
    assert_scenes(path, (LARGE, 0.5, [1]), (SMALL, small_mpp, [1]))


def test_each_scene_keeps_its_own_pyramid(tmp_path):
    images = []
    for pixels, mpp in (SMALL, 0.25), (LARGE, 0.5), (OTHER, 0.5):
        images += [(pixels, ome(mpp) | {"subifds": 1}), (shrunk(pixels, 2), {"subfiletype": 1})]
    path = write(tmp_path / "a.ome.tif", *images)
    assert_scenes(path, (SMALL, 0.25, [1, 2]), (LARGE, 0.5, [1, 2]), (OTHER, 0.5, [1, 2]))
    with pytest.raises(SourceError, match="3 scenes"):
        open_slide(str(path), scene=3)


@pytest.mark.parametrize("level_mpp", [lambda _: None, lambda _: 0.5, lambda factor: 0.5 * factor])
def test_pyramid_that_bio_formats_flattened_into_images_is_one_scene(tmp_path, level_mpp):
    images = []
    for pixels in LARGE, OTHER:
        images += [(pixels, ome(0.5)), *((shrunk(pixels, factor), ome(level_mpp(factor))) for factor in (2, 8))]
    path = write(tmp_path / "a.ome.tif", *images, (texture(300, 100), ome() | {"tile": None}))
    assert_scenes(path, (LARGE, 0.5, [1, 2, 8]), (OTHER, 0.5, [1, 2, 8]))


@pytest.mark.parametrize("name", ["overview", "macro image", "a.vsi - Label", "SlidePreview", "Thumbnail_1"])
@pytest.mark.parametrize("is_first", [True, False])
def test_named_photograph_is_neither_scene_nor_level(tmp_path, name, is_first):
    images = [(LARGE, ome(0.5, "20x")), (shrunk(LARGE, 2), ome(1, name))]
    path = write(tmp_path / "a.ome.tif", *(images[::-1] if is_first else images))
    assert_scenes(path, (LARGE, 0.5, [1]))
    assert_scenes(path, (LARGE, 0.3, [1]), mpp=0.3)


@pytest.mark.parametrize("name", ["overview", "a.vsi - overview"])
def test_overview_is_no_scene_even_if_it_is_the_largest(tmp_path, name):
    path = write(tmp_path / "a.ome.tif", (LARGE, ome(2, name)), (SMALL, ome(0.5)))
    assert_scenes(path, (SMALL, 0.5, [1]))


@pytest.mark.parametrize("name", ["Ki-67 double label", "macro-dissected tumour"])
def test_scene_whose_name_has_a_photographs_word_is_kept(tmp_path, name):
    path = write(tmp_path / "a.ome.tif", (LARGE, ome(0.5, "normal")), (SMALL, ome(0.5, name)))
    assert_scenes(path, (LARGE, 0.5, [1]), (SMALL, 0.5, [1]))


def test_word_from_the_files_name_does_not_make_a_photograph(tmp_path):
    path = write(tmp_path / "a.ome.tif", (LARGE, ome(0.5, "macro_7.czi #1")), (SMALL, ome(0.5, "macro_7.czi #2")))
    assert_scenes(path, (LARGE, 0.5, [1]), (SMALL, 0.5, [1]))


def test_scene_in_another_file_is_not_this_files(tmp_path):
    def image(index, uuid):
        return (
            f'<Image ID="Image:{index}"><Pixels DimensionOrder="XYCZT" SizeX="256" SizeY="256" SizeC="3" SizeZ="1" '
            f'SizeT="1" PhysicalSizeX="{index + 1}" PhysicalSizeY="{index + 1}"><TiffData IFD="0">'
            f'<UUID FileName="{uuid}.ome.tif">{uuid}</UUID></TiffData></Pixels></Image>'
        )

    xml = f'<OME UUID="b">{image(0, "a")}{image(1, "b")}</OME>'
    assert_scenes(write(tmp_path / "renamed.tif", (SMALL, {"description": xml, "metadata": None})), (SMALL, 2, [1]))


def test_aperio_thumbnail_and_label_are_left_out_whatever_their_size(tmp_path):
    def page(text, **options):
        return {"description": f"Aperio Image Library v12\n{text}", "metadata": None} | options

    path = write(
        tmp_path / "a.svs",
        (LARGE, page("512x512|MPP = 0.5")),
        (LARGE, page("512x512 -> 512x512", tile=None)),
        (shrunk(LARGE, 4), page("512x512 -> 128x128")),
        (SMALL, page("label 256x256", subfiletype=1)),
    )
    assert_scenes(path, (LARGE, 0.5, [1, 4]))


def test_pixel_size_that_is_stated_twice_is_openslides(tmp_path):
    description = "Aperio Image Library v12\n512x512|MPP = 0.25|Filename = a|MPP = 0.5"
    with OpenSlide(path := write(tmp_path / "a.svs", (LARGE, {"description": description, "metadata": None}))) as slide:
        assert_scenes(path, (LARGE, float(slide.properties["openslide.mpp-x"]), [1]))


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("states_scale", [True, False])
@pytest.mark.parametrize("size_px", [(1152, 1152), (1152, 896), (1100, 1100)])
def test_padded_levels_do_not_move_tiles(tmp_path, is_marked, states_scale, size_px):
    pixels, images = texture(*size_px), []
    for factor in 1, 2, 4:
        level = shrunk(pixels, factor)
        level = np.pad(level, [(0, -side % 128) for side in level.shape[:2]] + [(0, 0)]) if factor > 1 else level
        images.append((level, tags(0.25 * (factor if states_scale else 1)) | {"subfiletype": is_marked and factor > 1}))
    with open_slide(str(write(tmp_path / "a.tif", *images))) as slide:
        assert slide.scene_count == 1
        for factor in 2, 4:
            tiles = all_tiles(slide, Tiling(mpp=0.25 * factor, tile=128).unfiltered())
            x, y, width, height = tiles.boxes[-1]
            assert (
                np.abs(tiles.pixels[-1] - shrunk(pixels[y : y + height, x : x + width], factor).astype(int)).max() <= 1
            )


def test_level_that_is_truly_a_third_is_kept(tmp_path):
    pixels = texture(1152, 1152)
    path = write(tmp_path / "a.tif", (pixels, tags(0.5)), (shrunk(pixels, 3), tags(0.5) | {"subfiletype": 1}))
    assert_scenes(path, (pixels, 0.5, [1, 3]))


def write_leica(path, *regions):
    """Each region is its levels, its corner and its pixel size, on 2,048 µm of glass."""
    pages, images = [], ""
    for levels, corner_nm, nm_per_px in [([glass(256, 256)], 0, 8000), *regions]:
        dimensions = "".join(
            f'<dimension sizeX="{len(level)}" sizeY="{len(level)}" r="{index}" ifd="{len(pages) + index}"/>'
            for index, level in enumerate(levels)
        )
        side_nm = nm_per_px * len(levels[0])
        images += (
            f'<image><pixels>{dimensions}</pixels><view sizeX="{side_nm}" sizeY="{side_nm}" offsetX="{corner_nm}" '
            f'offsetY="{corner_nm}"/><scanSettings><objectiveSettings><objective>{10_000 // nm_per_px}</objective>'
            "</objectiveSettings><illuminationSettings><illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )
        pages += [(level, tags(nm_per_px / 1000) | {"compression": "zlib"}) for level in levels]
    pages[0][1]["description"] = (
        '<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="2048000" sizeY="2048000">{images}</collection></scn>'
    )
    return write(path, *pages)


def test_alike_leica_regions_lie_on_one_glass_as_in_openslide(tmp_path):
    path = write_leica(tmp_path / "a.scn", ([LARGE], 256_000, 2000), ([OTHER], 1_280_000, 2000))
    truth = glass(1024, 1024, 255)
    truth[128:640, 128:640], truth[640:, 640:] = LARGE, OTHER[:384, :384]
    assert_scenes(path, (truth, 2, [1]))


@pytest.mark.parametrize(("nm_per_px", "factors"), [(250, [1]), (500, [1, 4])])
def test_leica_regions_of_other_scales_or_pyramids_are_scenes(tmp_path, nm_per_px, factors):
    levels = [shrunk(OTHER, factor) for factor in factors]
    path = write_leica(tmp_path / "a.scn", ([LARGE], 256_000, 500), (levels, 1_280_000, nm_per_px))
    assert_scenes(path, (LARGE, 0.5, [1]), (OTHER, nm_per_px / 1000, factors))


def write_two_czi_scenes(path):
    tiles = [(LARGE[..., ::-1].copy(), (-9000, 40), None, 0), (SMALL[..., ::-1].copy(), (-8232, 296), None, 1)]
    return write_czi(path, tiles, "zstd1:ExplicitLevel=1", scale_x=0.5e-6, scale_y=0.5e-6)


def test_each_scene_of_a_brightfield_czi_is_a_slide(tmp_path):
    assert_scenes(write_two_czi_scenes(tmp_path / "a.czi"), (LARGE, 0.5, [1]), (SMALL, 0.5, [1]))


def test_czi_that_openslide_opens_keeps_openslides_coordinates_as_a_slide(tmp_path):
    path = write_two_czi_scenes(tmp_path / "a.czi")
    # pylibCZIrw always writes these axes, which a slide scanner leaves out and OpenSlide refuses.
    data = bytearray(path.read_bytes().replace(b"Z\0\0\0", b"C\0\0\0").replace(b"T\0\0\0", b"C\0\0\0"))
    struct.pack_into("<q", data, 104, len(data))  # where the list of attachments lies, which OpenSlide needs
    path.write_bytes(data + struct.pack("<16sqq", b"ZISRAWATTDIR", 256, 256) + bytes(256))
    with open_slide(str(path)) as slide, OpenSlide(path) as reference:
        assert (slide.scene_count, slide.size_px, slide.mpp) == (1, reference.dimensions, 0.5)
        tiles = all_tiles(slide)
    assert tiles.boxes[-1].tolist() == [768, 256, 256, 256]
    assert np.array_equal(tiles.pixels[[0, -1]], [LARGE[:256, :256], SMALL])
