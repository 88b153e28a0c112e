import json
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from raypath.encoders.catalogue import image_encoder
from raypath.encoders.spec import Encoder
from raypath.errors import InputError
from raypath.models.cell.networks import attention
from raypath.models.cell.networks.attention import attend
from raypath.models.cell.networks.backbones import Trunk, architecture_of, pretrained_backbone, weightless_backbone
from raypath.models.cell.networks.cafnet import CoAttention
from raypath.models.cell.networks.catalogue import NETWORKS, build_network
from raypath.models.cell.networks.hccnn import HyperConnection
from raypath.models.cell.networks.mmtm import Transfer
from tests.builders import save_timm_model

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
VARIANTS = {name: (name, {}) for name in NETWORKS} | {
    "conventional": ("cafnet", {"co_attention": "conventional"}),
    "no_co_attention": ("cafnet", {"co_attention": "off"}),
    "no_fusion": ("cafnet", {"attention_fusion": False}),
}
both_forms = pytest.mark.parametrize("transposed", [True, False])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def build(variant, backbone="test_resnet", outputs=1, channels=(3, 4)):
    """A network and the number of channels that it reads."""
    name, options = VARIANTS[variant]
    channels = channels[: NETWORKS[name][1]]
    return build_network(name, channels, outputs, weightless_backbone(backbone), **options), sum(channels)


def awake(network):
    """Moves the gains that start at zero, behind which a miswired branch would go unseen."""
    for parameter in network.parameters():
        if not parameter.any():
            nn.init.uniform_(parameter, 0.1, 0.3)
    return network


def without_gradient(network, channels, floor):
    """Parameters whose gradient is absent or mere rounding noise, as that of a bias before batch normalisation is."""
    logits = network(torch.randn(4, channels, 40, 40, dtype=next(network.parameters()).dtype))
    F.binary_cross_entropy_with_logits(logits, torch.rand_like(logits)).backward()
    return [name for name, p in network.named_parameters() if p.grad is None or not p.grad.abs().max() > floor]


@pytest.mark.parametrize(
    ("name", "millions"),
    {
        "single_stream": 23.5,
        "early_fusion": 23.5,
        "two_stream": 48.1,
        "late_fusion": 48.1,
        "mmtm": 53.7,
        "cafnet": 96.4,
        "hccnn": 214.9,
    }.items(),
)
def test_resnet50_networks_have_the_published_size(name, millions):
    with torch.device("meta"):
        network, _ = build(name, "resnet50")
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


@pytest.mark.parametrize(("name", "shape"), [("cafnet", (1024, 14, 14)), ("hccnn", (2048, 7, 7))])
def test_the_fused_map_has_the_published_shape(name, shape):
    with torch.device("meta"):
        network, _ = build(name, "resnet50")
        network.head.forward = lambda *maps: [each.shape[1:] for each in maps]
        assert network(torch.empty(2, 7, 224, 224)) == [(2048, 7, 7), (2048, 7, 7), shape]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_learns_once_the_zero_gains_have_taken_a_step(variant):
    network, channels = build(variant)
    without_gradient(network.double(), channels, 0)
    torch.optim.AdamW(network.parameters(), lr=0.01).step()
    network.zero_grad()
    assert without_gradient(network, channels, 1e-13) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_every_parameter_gets_a_gradient_with_resnet50(name):
    network, channels = build(name, "resnet50")
    assert without_gradient(awake(network), channels, 0) == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_channels_side_and_classes_and_a_batch_of_one(variant):
    network, channels = build(variant, outputs=3, channels=(1, 5))
    awake(network).eval()
    for side in (32, 45):
        pixels = torch.randn(3, channels, side, side, requires_grad=True)
        logits = network(pixels)
        assert logits.shape == (3, 3)
        torch.testing.assert_close(network(pixels[:1]), logits[:1])
        assert torch.autograd.grad(logits.sum(), pixels)[0].abs().sum((0, 2, 3)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_mixed_precision_and_channels_last_change_little(variant, device):
    network, channels = build(variant)
    pixels = torch.randn(4, channels, 48, 48)
    expected = awake(network).eval()(pixels)
    network.to(device, memory_format=torch.channels_last)
    pixels = pixels.to(device, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(network(pixels).float().cpu(), expected, atol=0.02, rtol=0.03)
        logits = network.train()(pixels)
    logits.sum().backward()
    assert all(p.grad.isfinite().all() for p in network.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=NEEDS_GPU)]
)
@pytest.mark.parametrize("name", ["two_stream", "mmtm", "hccnn", "cafnet"])
def test_networks_compile_to_one_graph(name, device, backend):
    network, channels = build(name)
    awake(network).to(device).eval()
    pixels = torch.randn(2, channels, 32, 32, device=device, requires_grad=True)
    compiled, plain = torch.compile(network, fullgraph=True, backend=backend)(pixels), network(pixels)
    torch.testing.assert_close(compiled, plain, atol=1e-3, rtol=1e-2)
    assert error(*(torch.autograd.grad(logits.sum(), pixels)[0] for logits in (compiled, plain))) < 0.05


def error(found, expected):
    return (found.to(expected) - expected).norm() / expected.norm()


def plain_attention(queries, keys, values, transposed):
    weights = torch.einsum("bic,bjc->bij", queries, keys).softmax(2)
    return torch.einsum("bij,bic->bjc" if transposed else "bij,bjc->bic", weights, values)


def with_gradients(function, inputs, d_result, transposed):
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs, transposed=transposed)
    return [result, *torch.autograd.grad(result, inputs, d_result)]


@both_forms
@given(batch=st.integers(1, 5), positions=st.integers(1, 20), rows=st.integers(1, 8), elements=st.integers(1, 400))
def test_attention_equals_the_plain_formula_however_it_is_cut(transposed, batch, positions, rows, elements):
    *inputs, d_result = (3 * torch.randn(batch, positions, width, dtype=torch.float64) for width in (2, 2, 5, 5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_BLOCK_ROWS", rows)
        patch.setattr(attention, "_BLOCK_ELEMENTS", elements)
        found = with_gradients(attend, inputs, d_result, transposed)
    torch.testing.assert_close(found, with_gradients(plain_attention, inputs, d_result, transposed))


@both_forms
@pytest.mark.parametrize("device", DEVICES)
def test_attention_keeps_its_precision_under_autocast(transposed, device):
    # Scores of this size, rounded to bfloat16, would be off by tenths.
    tensors = [4 * torch.randn(2, 700, width).bfloat16() for width in (8, 8, 64, 64)]
    exact, rounded = [each.double() for each in tensors], [each.to(device) for each in tensors]
    with torch.autocast(device, torch.bfloat16):
        found = with_gradients(attend, rounded[:3], rounded[3], transposed)
    expected = with_gradients(plain_attention, exact[:3], exact[3], transposed)
    assert max(map(error, found, expected)) < 0.01


@both_forms
def test_attention_is_declared_truly_to_the_compiler(transposed):
    inputs = [torch.randn(2, width, 9).bfloat16().mT.requires_grad_() for width in (2, 2, 4)]
    assert set(torch.library.opcheck(attend, inputs, {"transposed": transposed}).values()) == {"SUCCESS"}


def memory_bytes(work):
    """The largest allocation, and about the most that was held at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events])
    return changes.max(), changes.cumsum(0).max()


@pytest.mark.parametrize("published", [True, False])
def test_co_attention_never_holds_the_matrix_of_even_one_cell(published):
    block, maps = awake(CoAttention(8, published=published)), torch.randn(2, 1, 8, 56, 56)
    largest, peak = memory_bytes(lambda: sum(block(*maps)).sum().backward())
    matrix = 4 * 56**4
    assert matrix / 10 < largest < matrix / 5
    assert peak < matrix


def test_attention_blocks_do_not_grow_with_the_batch(monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_ELEMENTS", 2**16)
    inputs = torch.randn(3, 64, 128, 2, requires_grad=True)
    largest, _ = memory_bytes(lambda: attend(*inputs, transposed=True).sum().backward())
    assert largest == 4 * 2**16


@pytest.mark.parametrize("published", [True, False])
def test_co_attention_follows_its_formula(published):
    block, (b, f) = CoAttention(16, published=published), torch.randn(2, 3, 16, 4, 5)
    torch.testing.assert_close(block(b, f), (b, f))
    awake(block)

    def pointwise(layer, maps):
        return F.conv2d(maps, layer.weight[:, :, None, None], layer.bias).flatten(2)

    def expected(branch, branch_maps, other, other_maps):
        s = (pointwise(other.query, other_maps).mT @ pointwise(other.key, other_maps)).softmax(2)
        attended = pointwise(branch.value, branch_maps) @ (s if published else s.mT)
        return branch_maps + branch.gain * attended.view(3, 16, 4, 5)

    torch.testing.assert_close(
        block(b, f),
        (expected(block.brightfield, b, block.fluorescence, f), expected(block.fluorescence, f, block.brightfield, b)),
    )


def test_cafnet_follows_its_formula():
    network, pixels = awake(build("cafnet")[0]).eval(), torch.randn(2, 7, 40, 40)

    def mix(block, x, y):
        weights = torch.cat([block.score_first(x), block.score_second(y)], 1).softmax(1)
        return weights[:, :1] * x + weights[:, 1:] * y

    bs, fs = network.brightfield.stages, network.fluorescence.stages
    b, f = network.brightfield.stem(pixels[:, :3]), network.fluorescence.stem(pixels[:, 3:])
    b, f = network.co_attentions[0](bs[0](b), fs[0](f))
    u = mix(network.fusions[0], b, f)
    for stage in (1, 2):
        b, f = network.co_attentions[stage](bs[stage](b), fs[stage](f))
        fusion = network.fusions[stage]
        u = mix(fusion.stages, mix(fusion.modalities, b, f), fusion.advance(u))
    torch.testing.assert_close(network(pixels), network.head(bs[3](b), fs[3](f), u))


def test_a_transfer_scales_whole_channels_by_what_the_other_modality_holds():
    transfer, (b, f) = Transfer(32), torch.rand(2, 2, 32, 3, 3) + 1
    gates = torch.cat(transfer(b, f), 1) / torch.cat([b, f], 1)
    torch.testing.assert_close(gates, gates[:, :, :1, :1].expand_as(gates))
    assert ((gates > 0) & (gates < 1)).all()
    torch.testing.assert_close(transfer(b, f.flip(2))[0], transfer(b, f)[0])
    assert not torch.allclose(transfer(b, 2 * f)[0], transfer(b, f)[0])


def test_hyper_connection_follows_its_formula_when_its_residual_branches_are_silent():
    block, maps = HyperConnection(3, 8, 12, 2).eval(), torch.randn(3, 2, 8, 6, 6)
    first, second = block.advance
    for branch in (block.refine, first.body, second.body, block.attend.local):
        for parameter in branch.parameters():
            nn.init.zeros_(parameter)
    x = second.shortcut(first.shortcut(block.merge(torch.cat(list(maps), 1)).relu()).relu()).relu()
    overall = block.attend.overall(F.adaptive_avg_pool2d(x, 1).flatten(1))
    torch.testing.assert_close(block(*maps), x * (overall.view(2, 12, 1, 1) + x).sigmoid())


@pytest.mark.parametrize(("variant", "linked"), [("cafnet", True), ("no_co_attention", False), ("hccnn", False)])
def test_only_co_attention_lets_one_stream_alter_the_other(variant, linked):
    network, pixels = awake(build(variant)[0]).eval(), torch.randn(2, 7, 32, 32, requires_grad=True)
    network.head.forward = lambda brightfield, *_: brightfield
    network(pixels).sum().backward()
    assert pixels.grad[:, 3:].any() == linked


def test_cafnet_without_fusion_has_a_two_branch_head():
    network, _ = build("no_fusion")
    assert not [name for name in network.state_dict() if name.startswith("fusions")]
    assert network.head.classify[-1].in_features == 256


@pytest.mark.parametrize("architecture", ["test_resnet", "resnet18"])
def test_a_trunk_is_timms_network_but_for_the_first_convolution(architecture):
    resnet, pixels = awake(timm.create_model(architecture)).eval(), torch.randn(1, 3, 40, 40)
    trunk = Trunk(lambda: resnet, 3)
    assert not torch.allclose(trunk(pixels), resnet.forward_features(pixels))
    trunk.stem[0].weight = next(resnet.parameters())
    torch.testing.assert_close(trunk(pixels), resnet.forward_features(pixels))


def test_pretrained_streams_are_unshared_and_load_into_weightless_ones(tiny_encoder):
    encoder = image_encoder(tiny_encoder)
    trained = build_network("late_fusion", (3, 4), 1, pretrained_backbone(encoder))
    assert all(module.training for module in trained.modules())
    weights = [trunk.stages[1][0].conv1.weight for trunk in (trained.brightfield, trained.fluorescence)]
    saved = load_file(Path(tiny_encoder, "model.safetensors"))["layer2.0.conv1.weight"]
    torch.testing.assert_close(weights, [saved, saved])
    assert weights[0].data_ptr() != weights[1].data_ptr()

    loaded = build_network("late_fusion", (3, 4), 1, weightless_backbone(architecture_of(encoder)))
    loaded.load_state_dict(trained.state_dict())
    pixels = torch.randn(2, 7, 32, 32)
    torch.testing.assert_close(loaded.eval()(pixels), trained.eval()(pixels))


def test_other_backbones_are_refused(tmp_path):
    for attempt in (
        lambda: build_network("mmtm", (3, 4), 1, lambda: timm.create_model("test_vit")),
        lambda: pretrained_backbone(image_encoder(save_timm_model("test_vit", tmp_path))),
        lambda: pretrained_backbone(Encoder("", layout="dsmil")),
        lambda: weightless_backbone("test_vit"),
        lambda: weightless_backbone(f"local-dir:{tmp_path}"),
    ):
        with pytest.raises(InputError, match="not one of timm's ResNets"):
            attempt()


def test_a_resnet_that_its_name_would_not_rebuild_is_refused(tmp_path):
    config = Path(save_timm_model("test_resnet", tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_args": {"output_stride": 8}}))
    with pytest.raises(InputError, match="model_args"):
        pretrained_backbone(image_encoder(str(tmp_path)))


@pytest.mark.parametrize(("name", "channels"), [("cafnet", (3,)), ("single_stream", (3, 4))])
def test_the_wrong_number_of_modalities_is_refused(name, channels):
    with pytest.raises(InputError, match=f"{name} reads .* but was given {len(channels)}"):
        build_network(name, channels, 1, weightless_backbone("test_resnet"))


def test_a_pretrained_first_layer_answers_repeated_channels_as_it_did_three(tiny_encoder):
    encoder, pixels = image_encoder(tiny_encoder), torch.rand(2, 3, 32, 32)
    kept, fresh = (Trunk(pretrained_backbone(encoder, keeps_first_layer=keeps), 6).stem[0] for keeps in (True, False))
    expected = next(pretrained_backbone(encoder)().parameters())
    torch.testing.assert_close(kept(pixels.repeat(1, 2, 1, 1)), kept._conv_forward(pixels, expected, None))
    assert not torch.allclose(fresh.weight, kept.weight)
