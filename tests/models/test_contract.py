"""What every model must do. A new one is enrolled by its name in the settings."""

from dataclasses import asdict
from functools import cache
from typing import get_args

import numpy as np
import pytest
import torch

from raypath.encoders.catalogue import image_encoder
from raypath.errors import RunError
from raypath.learning.context import Context
from raypath.learning.patients import Patient
from raypath.models.bundle import Card, load_model, save_model, save_weights
from raypath.models.familiar import Familiar
from raypath.models.fusions import FUSIONS
from raypath.study.cell_settings import Architecture
from raypath.study.model_settings import Aggregator, ControlSettings, ModelSettings
from tests.builders import (
    accuracy,
    cell_patients,
    image_patients,
    new_cell_model,
    new_image_model,
    new_model,
    planted_patients,
    quick_cells,
)

OF_CELLS = (*get_args(Architecture), "mean_colour")
QUICK = {"epochs": 6, "lr": 1e-3, "batch_size": 6, "trees": 30}
ENTRIES = {
    name: {"model": name} | {key: value for key, value in QUICK.items() if key in settings.model_fields}
    for settings in get_args(get_args(ModelSettings)[0])
    for name in get_args(settings.model_fields["model"].annotation)
    if settings is not ControlSettings
}
ENTRIES |= {fusion: ENTRIES["mpath_net"] | {"fusion": fusion} for fusion in FUSIONS if fusion != "concat"}
ENTRIES |= {f"{name} alone": ENTRIES[name] | {"inputs": ["slide"]} for name in get_args(Aggregator)}
ENTRIES["dsmil alone"]["lr"] = 0.03  # it is linear in the 8 features, so has few weights to move
ENTRIES["ensemble of networks"] = {"model": "ensemble", "members": [ENTRIES["abmil alone"], "tfidf"], "rule": "mean"}
del ENTRIES["transmil"], ENTRIES["transmil alone"]  # a step takes a second here; test_aggregators.py covers it

pytestmark = pytest.mark.parametrize("name", ENTRIES)


@cache
def patients_for(name, encoder):
    """Training, validation and test patients."""
    if name == "finetuned":
        return [image_patients(encoder, count, 3, seed) for seed, count in enumerate((45, 12, 12))]
    if name in OF_CELLS:
        return cell_patients(12, 3), cell_patients(3, 3, seed=1), cell_patients(9, 3, seed=2)
    return planted_patients(45), planted_patients(9, seed=1), planted_patients(30, seed=2)


@pytest.fixture(scope="module")
def unfitted(tiny_encoder):
    def make(name):
        if name == "finetuned":
            entry = ENTRIES[name] | {"backbone": tiny_encoder, "side": 32, "precision": "fp32", "lr": 3e-3}
            return new_image_model(entry, tiny_encoder, classes=3)
        if name not in OF_CELLS:
            return new_model(ENTRIES[name])
        # In half precision, a cell's score depends a little on the size of its batch.
        entry = quick_cells(name, tiny_encoder, precision="fp32", epochs=5) if name != "mean_colour" else name
        return new_cell_model(entry, classes=3)

    return make


@pytest.fixture(scope="module")
def fitted(unfitted, tiny_encoder):
    @cache
    def fit(name):
        model = unfitted(name)
        model.fit(*patients_for(name, tiny_encoder)[:2], Context())
        return model

    return fit


@pytest.fixture
def tested(name, tiny_encoder):
    return patients_for(name, tiny_encoder)[2]


def test_it_finds_a_planted_signal(name, fitted, tested):
    assert accuracy(fitted(name), [patient for patient in tested if fitted(name).reads(patient)]) >= 0.9


def test_each_patient_is_scored_alone_and_everybody_gets_probabilities(name, fitted, tested):
    patients = [*tested[:6], Patient("nothing", {})]
    together = fitted(name).predict(patients)
    np.testing.assert_allclose(together.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(together, [fitted(name).predict([patient])[0] for patient in patients], atol=1e-6)
    np.testing.assert_allclose(together[-1], 1 / 3)


def test_the_same_seed_gives_the_same_model(name, unfitted, fitted, tested, tiny_encoder):
    again = unfitted(name)
    again.fit(*patients_for(name, tiny_encoder)[:2], Context(cache_bytes=0))
    np.testing.assert_allclose(again.predict(tested), fitted(name).predict(tested), atol=1e-6)


def test_it_is_saved_whole_and_without_ids_or_words(name, fitted, tested, tmp_path):
    model = fitted(name)
    recipes = {input_name: {"settings": settings.model_dump()} for input_name, settings in model.inputs.items()}
    save_weights(str(tmp_path / "fit"), model, [Patient("secret-id", {})], Familiar({}))
    backbones = {backbone: asdict(image_encoder(backbone)) for backbone in model.settings.backbones}
    card = Card(settings=model.settings, classes=model.classes, patient="id", recipes=recipes, backbones=backbones)
    save_model(str(tmp_path / "model"), {"0": (card, str(tmp_path / "fit"))})
    for folder in ("model", "model/fold-0"):
        loaded = load_model(tmp_path / folder)
        np.testing.assert_allclose(loaded.predict(tested), model.predict(tested), atol=1e-7)
        assert (loaded.has_seen("secret-id"), loaded.has_seen("other")) == (True, False)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("model/**/*.*"))
    assert b"secret-id" not in stored
    assert b"finding" not in stored


def test_attention_is_a_share_for_each_instance(name, fitted, tested):
    attention = fitted(name).attention(tested[0])
    assert set(attention) == set(fitted(name).inputs)
    for input_name, shares in attention.items():
        assert shares.shape == (len(tested[0].read(input_name).features),)
        assert shares.sum() == pytest.approx(1, abs=1e-5)


def test_an_input_that_nobody_has_is_an_error(name, unfitted):
    with pytest.raises(RunError, match="No training patient has a usable"):
        unfitted(name).fit([Patient(str(n), {}, n % 3) for n in range(6)], [], Context())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_what_it_learns_on_a_gpu_it_predicts_on_a_cpu(name, unfitted, tested, tiny_encoder, tmp_path):
    model, restored = unfitted(name), unfitted(name)
    model.fit(
        *patients_for(name, tiny_encoder)[:2], Context(device="cuda", checkpoints=str(tmp_path), checkpoint_every_s=0)
    )
    restored.restore(model.state())
    np.testing.assert_allclose(restored.predict(tested), model.predict(tested), atol=1e-3)
