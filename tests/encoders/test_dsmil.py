import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from raypath.encoders.catalogue import image_encoder
from raypath.encoders.images import TileEncoder
from raypath.errors import InputError
from raypath.testing import check_encoder
from tests.encoders.test_images import smooth_tiles


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    network = torchvision.models.resnet18(norm_layer=nn.InstanceNorm2d).eval()
    network.fc = nn.Identity()
    return network


def simclr_tensors(resnet):
    parts = {"features": nn.Sequential(*list(resnet.children())[:-1]), "l1": nn.Linear(8, 8), "l2": nn.Linear(8, 4)}
    return nn.ModuleDict(parts).state_dict()


def load(tensors, folder):
    torch.save(tensors, folder / "model.pth")
    return TileEncoder.load(image_encoder("dsmil", str(folder / "model.pth")), "cpu", "fp32")


@pytest.mark.parametrize("prefix", ["", "module.", "feature_extractor."])
def test_each_layout_equals_torchvision_on_unnormalised_pixels(resnet, prefix, tmp_path):
    tensors = resnet.state_dict() if prefix == "feature_extractor." else simclr_tensors(resnet)
    pixels = smooth_tiles(2, 96)
    with torch.no_grad():
        expected = resnet(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    features = load({prefix + key: tensor for key, tensor in tensors.items()}, tmp_path)(pixels)
    assert features.shape == (2, 512)
    if not prefix:
        check_encoder(image_encoder("dsmil", str(tmp_path / "model.pth")), side_px=64)
    np.testing.assert_allclose(features, expected, atol=1e-3, rtol=1e-3)


def test_a_checkpoint_of_anything_else_is_refused(resnet, tmp_path):
    tensors = simclr_tensors(resnet)
    del tensors["features.5.0.downsample.0.weight"]
    with pytest.raises(InputError, match=r"1 missing .* layer2\.0\.downsample\.0\.weight"):
        load(tensors, tmp_path)
    with pytest.raises(InputError, match="left over"):
        load(simclr_tensors(torchvision.models.resnet18()), tmp_path)
    with pytest.raises(InputError, match="UnpicklingError"):
        load({"network": nn.Identity()}, tmp_path)


@pytest.mark.parametrize("weights", [None, "absent.pth"])
def test_without_its_checkpoint_it_says_where_to_get_one(weights):
    with pytest.raises(InputError, match=r"dsmil-wsi, and set `weights`"):
        image_encoder("dsmil", weights)
