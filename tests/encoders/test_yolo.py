"""YOLO files are written here as Ultralytics writes them, with random weights."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from raypath.encoders.catalogue import image_encoder
from raypath.encoders.networks import load_network
from raypath.encoders.yolo import classification_model
from raypath.errors import InputError
from raypath.training.context import Context
from tests.builders import image_patients, new_image_model

needs_extra = pytest.mark.skipif(not find_spec("ultralytics"), reason="needs the yolo extra")


@pytest.fixture
def released(tmp_path):
    def save(name, **extra):
        model = classification_model()(f"{name}.yaml", verbose=False)
        model(torch.rand(4, 3, 64, 64))  # gives batch normalisation statistics of its own
        model.transforms = transforms.Compose([transforms.Resize(224), transforms.ToTensor()])
        torch.save({"model": model.half(), "ema": None, "train_args": {"imgsz": 224}, **extra}, tmp_path / f"{name}.pt")
        return model.float().eval(), str(tmp_path / f"{name}.pt")

    return save


@needs_extra
@pytest.mark.parametrize("name", ["yolov8n-cls", "yolo11n-cls"])
def test_a_released_file_gives_ultralytics_features_and_trains(name, released, tiny_encoder):
    (reference, path), images = released(name), torch.rand(2, 3, 64, 64)
    reference.model[-1].linear = torch.nn.Identity()
    torch.testing.assert_close(load_network(image_encoder(path))[0](images), reference(images)[1])
    model = new_image_model({"model": "finetuned", "backbone": path, "side": 64, "epochs": 4, "lr": 1e-3}, tiny_encoder)
    curves = model.fit(image_patients(tiny_encoder, 24), [], Context())
    assert curves[-1]["train_loss"] < curves[0]["train_loss"]
    assert np.isfinite(model.predict(image_patients(tiny_encoder, 24))).all()


@needs_extra
def test_nothing_that_a_file_names_is_run(released, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match="could not be loaded"):
        load_network(image_encoder(released("yolo11n-cls", extra=MakesAFolder())[1]))
    assert not (tmp_path / "made").exists()


@needs_extra
def test_loading_looks_up_no_host_and_leaves_no_settings(released, tmp_path):
    script = (
        "import socket, sys; socket.getaddrinfo = socket.socket.connect = lambda *_: sys.exit('network')\n"
        "from pathlib import Path; from raypath.encoders.yolo import load_yolo; load_yolo(Path(sys.argv[1]))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("YOLO", "XDG_CONFIG"))}
    home = tmp_path / "home"
    home.mkdir()
    subprocess.run(
        [sys.executable, "-c", script, released("yolov8n-cls")[1]], check=True, env=environment | {"HOME": str(home)}
    )
    assert not list(home.rglob("settings.json"))
    assert Image.open.__module__ == "PIL.Image"  # Ultralytics' own would install a package on meeting a bad file


def test_without_the_extra_the_message_names_it_and_its_licence(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics.nn.tasks", None)
    (tmp_path / "yolo11n-cls.pt").write_bytes(b"")
    with pytest.raises(InputError, match=r"AGPL-3\.0.*\.\[yolo\]"):
        load_network(image_encoder(str(tmp_path / "yolo11n-cls.pt")))
