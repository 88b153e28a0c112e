"""`kind: image`."""

import io
import json

import cv2
import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

import raypath
from raypath.errors import SourceError
from raypath.inputs.executor import InProcess
from raypath.inputs.gathering import gather
from raypath.inputs.listing import list_files
from raypath.inputs.recipes import saved_recipe
from raypath.models.saving.migration import migrated_card
from raypath.slides import photographs
from raypath.tables.table import read_table
from raypath.training.image_variants import augmented_copy
from tests.builders import image_input, image_rows, prepare_here, save_timm_model, train_here, write_study

RGB = cv2.GaussianBlur(np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8), (0, 0), 1)
RGB[:8, :8] = 255
GREY = RGB[..., 0]
UPRIGHT_AFTER_A_TURN = Image.Exif()
UPRIGHT_AFTER_A_TURN[0x0112] = 6


def saved(pixels, kind="PNG", **options):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        content := io.BytesIO(), kind, **options
    )
    return content.getvalue()


def tiff(pixels, **options):
    tifffile.imwrite(content := io.BytesIO(), pixels, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (saved(GREY), GREY[..., None]),
        (saved(Image.fromarray(RGB).convert("RGBA")), RGB),
        (saved(np.dstack([RGB, 255 * (GREY > 128).view(np.uint8)])), np.where(GREY[..., None] > 128, RGB, 255)),
        (saved(GREY.astype(np.uint16) * 257), GREY[..., None]),
        (cv2.imencode(".png", RGB[..., ::-1].astype(np.uint16) * 257)[1].tobytes(), RGB),
        (tiff(RGB.astype(np.uint16) * 16, photometric="rgb"), RGB),
        (tiff(np.rot90(GREY).astype(np.uint16) * 257, extratags=[(274, "H", 1, 6)]), GREY[..., None]),
        (saved(np.rot90(RGB), "TIFF", exif=UPRIGHT_AFTER_A_TURN), RGB),
        (saved(np.rot90(RGB), exif=UPRIGHT_AFTER_A_TURN), RGB),
        (saved(np.rot90(RGB), "JPEG", exif=UPRIGHT_AFTER_A_TURN, quality=100, subsampling=0), RGB),
        (saved(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
    ],
    ids=range(11),
)
def test_grey_alpha_deep_and_turned_files_give_what_a_viewer_shows(content, expected):
    np.testing.assert_allclose(photographs.decode(content), np.broadcast_to(expected, RGB.shape).astype(int), atol=4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(RGB, "JPEG")[:-300], "not a whole"),
        (b"%PDF-1.4", "not a whole"),
        (tiff(np.stack([GREY, GREY])), "several frames"),
        (tiff(GREY.astype(np.float32)), "32-bit"),
        (saved(Image.new("1", (13_000, 13_000)))[:100], "kind: slide"),
    ],
    ids=range(5),
)
def test_a_file_that_is_not_one_picture_says_so(content, message):
    with pytest.raises(SourceError, match=message):
        photographs.decode(content)


def test_a_digest_ignores_mirroring_and_quarter_turns_but_no_pixel():
    changed = RGB.copy()
    changed[20, 20, 0] ^= 1
    same = {photographs.pixel_digest(pixels) for pixels in (RGB, RGB[::-1], np.rot90(RGB), np.rot90(RGB[:, ::-1], 3))}
    assert len(same) == 1
    assert photographs.pixel_digest(changed) not in same


def test_a_copy_has_no_black_corner_and_varies_in_brightness_by_a_fifth():
    rng = np.random.default_rng(0)
    copies = np.array([augmented_copy(np.full((30, 40, 3), 100, np.uint8), rng) for _ in range(200)]).reshape(200, -1)
    assert np.ptp(copies, axis=1).max() == 0
    assert (copies.min(), copies.max()) == pytest.approx((80, 120), abs=1)


def test_convnext_features_are_normalised_at_each_position_and_then_averaged(tmp_path):
    weights = save_timm_model("test_convnext", tmp_path / "weights")
    settings = {"kind": "image", "column": "image", "encoder": "convnext_tiny", "weights": weights, "precision": "fp32"}
    rows = image_rows(tmp_path, 8)
    bag = prepare_here(write_study(tmp_path, rows, {"image": settings})).patients[0].read("image")
    network = timm.create_model(f"local-dir:{weights}", pretrained=True).eval()
    pixels = np.asarray(Image.open(rows[0]["image"]).resize((512, 384), Image.Resampling.BICUBIC)) / 255
    image = torch.tensor((pixels - network.pretrained_cfg["mean"]) / network.pretrained_cfg["std"]).float()
    with torch.no_grad():
        positions = network.forward_features(image.permute(2, 0, 1)[None])[0].flatten(1).T
        normed = torch.layer_norm(
            positions, positions.shape[1:], network.head.norm.weight, network.head.norm.bias, 1e-6
        )
    assert len(positions) == 12 * 16
    np.testing.assert_allclose(bag.features[0], normed.mean(0), atol=2e-3)
    assert bag.records["copies"].shape == (1, 3, bag.features.shape[1])


def test_one_bad_image_is_named_by_check_and_fails_alone(tmp_path, tiny_encoder):
    rows = image_rows(tmp_path, 8)
    (tmp_path / "3.png").write_text("not an image")
    study = write_study(
        tmp_path, rows, {"image": {"kind": "image", "column": "image", "encoder": tiny_encoder, "size": [32, 32]}}
    )
    (problem,) = raypath.check(study).problems
    assert "3.png: it is not a whole" in problem
    assert [entry.patient for entry in prepare_here(study).failures] == ["p003"]


def deep_rows(folder, peaks):
    """16-bit images whose left half is 2,000 and whose right half is each one's peak."""
    for number, peak in enumerate(peaks):
        pixels = np.full((32, 48), 2000, np.uint16)
        pixels[:, 24:] = peak
        pixels[0, 0] = 100 * number  # so that no two are duplicates
        Image.fromarray(pixels).save(folder / f"{number}.{'tif' if number % 3 else 'png'}")
    paths = sorted(folder.glob("[0-9]*.*"), key=lambda path: int(path.stem))
    return [{"id": f"p{number}", "label": "ab"[number % 2], "image": str(path)} for number, path in enumerate(paths)]


def left_halves(patients):
    return {int(patient.bags["image"][0].read_pixels()[16, 10, 0]) for patient in patients}


@pytest.mark.parametrize(("brightest", "white"), [(4095, 4095), (4096, 4095), (4200, 16383), (40_000, 65535)])
def test_all_16_bit_images_of_a_study_are_read_on_one_scale(tmp_path, tiny_encoder, brightest, white):
    rows = deep_rows(tmp_path, [2100, 4095, brightest, 3000] * 2)
    prepared = prepare_here(write_study(tmp_path, rows, {"image": image_input(tiny_encoder)}))
    assert left_halves(prepared.patients) == {round(2000 * 255 / white)}


def test_a_hot_pixel_does_not_darken_the_study():
    pixels = np.full((20, 20), 3000, np.uint16)
    pixels[5, 5] = 65535
    assert photographs.white_level(saved(pixels)) == 4095


def test_a_saved_model_keeps_its_scale_and_refuses_an_image_beyond_it(tmp_path, tiny_encoder):
    rows = deep_rows(tmp_path, [3000, 9000] * 8 + [2100, 60_000])
    train_here(
        write_study(tmp_path, rows[:16], {"image": image_input(tiny_encoder)}, models=["logistic"], output="out")
    )
    card = json.loads((tmp_path / "out/models/logistic/model.json").read_text())
    write_study(tmp_path / "new", rows[16:], {})
    table = read_table(str(tmp_path / "new/cohort.csv"), "id")

    def prepared_with(card):
        listing = list_files(saved_recipe(card["recipes"]["image"]), table, ["p16", "p17"])
        ledger, _ = gather({"image": listing}, ["p16", "p17"], str(tmp_path / "store"), InProcess())
        return [entry.reason or int(entry.bag.read_pixels()[16, 10, 0]) for entry in ledger]

    dim, bright = prepared_with(card)
    assert dim == round(2000 * 255 / 16383)
    assert "it uses 16 bits, and this input's images are read with 14" in bright

    for added_in_format_2 in ("white_level", "scales_each_image"):
        del card["recipes"]["image"][added_in_format_2]
    assert prepared_with(migrated_card(card | {"format": 1})) == [round(2000 * 255 / white) for white in (4095, 65535)]
