"""A model of the first release reads reports as it did, and what OCR gave then is not read again."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from raypath.inputs.base import BagRequest, Source
from raypath.inputs.recipes import file_recipe, saved_recipe
from raypath.models.saving.saved_model import load_model
from raypath.reports.document import Box, Line, Page
from raypath.reports.reading import ocr
from raypath.study.input_settings import ReportInput
from tests.stored.make_released_reports import RECORD, reports
from tests.stored.test_format_1 import unpack


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    saved = load_model(str(unpack(tmp_path_factory.mktemp("released")) / "out/models/tfidf")).card.recipes["report"]
    return saved_recipe(saved | {"settings": saved["settings"] | {"mask": False}})


def current(released, **changes):
    settings = ReportInput(**released.settings.model_dump() | {"keep_tables": True} | changes)
    return file_recipe(settings, ("a", "b"))


def read(recipe, path):
    request = BagRequest(Source("p", str(path)), path.name, str(path.parent / "bag"), str(path.parent))
    details = recipe._write_text(request).details
    return {"text": (path.parent / "bag/text.txt").read_text(), "removed": details["removed"]}


@pytest.mark.parametrize(("name", "expected"), json.loads(RECORD.read_text()).items())
def test_a_saved_recipe_gives_the_recorded_text_in_a_store_that_a_new_one_shares(released, tmp_path, name, expected):
    (path := tmp_path / name).write_bytes(reports()[name])
    new = read(current(released), path)
    assert read(released, path) == expected != new


def test_each_way_of_cleaning_has_its_own_bags(released):
    recipes = released, current(released), current(released, keep_tables=False)
    assert len({recipe.cache_key()[0] for recipe in recipes}) == 3
    assert saved_recipe(recipes[2].model_dump(mode="json")).cache_key() == recipes[2].cache_key()


def test_only_scanned_pages_with_tick_boxes_are_read_again(released, tmp_path, monkeypatch):
    calls = []

    def read_page(grey, tick_boxes=()):
        calls.append(len(tick_boxes))
        return Page((Line(f"This is reading number {len(calls)}.", Box(0.1, 0.4, 0.9, 0.5)),), "ocr")

    monkeypatch.setattr(ocr, "read_page", read_page)
    plain, form = (Image.fromarray(np.full((200, 200), 255, np.uint8)) for _ in range(2))
    ImageDraw.Draw(form).rectangle((50, 50, 74, 74), outline=0, width=2)
    plain.save(path := tmp_path / "scan.pdf", resolution=200, save_all=True, append_images=[form])
    assert read(released, path)["text"] == "This is reading number 1. This is reading number 2."
    for keep_tables in (True, False):
        found = read(current(released, keep_tables=keep_tables), path)
        assert found["text"] == "This is reading number 1. This is reading number 3."
    assert calls == [0, 0, 1]
