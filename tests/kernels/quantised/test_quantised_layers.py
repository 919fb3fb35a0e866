"""A quantised layer reads each kind of checkpoint as it is meant, and refuses every other."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from quantised_weights import FINEST, FORMATS, assert_right, layer_of, module_of, quantised_weight
from support import DEVICE, randn, slow
from torch import nn

N, K, BF16 = 136, 256, torch.bfloat16
EACH_FORMAT = pytest.mark.parametrize("kind", FORMATS)


def empty(kind, **options):
    return layer_of(module_of(kind))(K, N, **{"device": DEVICE} | options)


def stored(kind, layout=None, dtype=BF16):
    """A checkpoint in the layer's own form, and the weight that it means."""
    weight, scale, exact = quantised_weight(kind, layout or FINEST[kind], N, K, dtype)
    found = {"weight_scale": scale, "bias": randn(N)}
    if kind == "int4":
        return found | {"weight_packed": weight, "weight_shape": torch.tensor([N, K])}, exact
    return found | {"weight": weight}, exact


def assert_computes(layer, exact, bias):
    assert_right(lambda input, **_: layer(input), randn(3, K), None, None, exact, bias)


def assert_same_bits(found, wanted):
    assert found.keys() == wanted.keys()
    for key, x in wanted.items():
        assert (found[key].dtype, found[key].shape) == (x.dtype, x.shape), key
        assert torch.equal(found[key].cpu().view(torch.uint8), x.cpu().view(torch.uint8)), key


def by_compressed_tensors(preset, **changes):
    """What the library writes for a layer, and the weight that it says that means."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams

    layer = nn.Linear(K, N if "BLOCK" not in preset else 256, dtype=BF16)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    quantization.initialize_module_for_quantization(layer, scheme)
    rows, cols = (*layer.weight_scale.shape, 1)[:2]
    blocks = layer.weight.detach().unflatten(1, (cols, -1)).unflatten(0, (rows, -1))
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
    compress_module(layer)
    checkpoint = copy.deepcopy(layer.state_dict())
    layer.weight_scale.data = layer.weight_scale.double()
    decompress_module(layer)
    return checkpoint, layer.weight.detach().to(DEVICE, torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, preset, changes",
    [
        ("fp8", "FP8", {}),
        ("fp8", "FP8_DYNAMIC", {}),
        ("fp8", "FP8_BLOCK", {}),
        ("int8", "W8A8", {}),
        ("int8", "W8A16", {}),
        ("int4", "W4A16", {}),
        ("int4", "W4A16", {"group_size": 32}),
    ],
)
def test_what_compressed_tensors_writes(kind, preset, changes):
    checkpoint, exact = by_compressed_tensors(preset, **changes)
    layer = layer_of(module_of(kind))(K, len(exact), device=DEVICE)
    layer.load_state_dict(checkpoint)
    assert_computes(layer, exact, checkpoint["bias"].to(DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, preset, changes, reason",
    [
        ("int4", "W4A16_ASYM", {}, "weight_zero_point"),
        ("int4", "W4A16", {"group_size": 16}, "32, 64 or 128"),
        ("int4", "W8A16", {}, r"weight_packed must be torch.int32 of \(136, 32\)"),
        ("int8", "W4A16", {}, r"weight_packed must be torch.int32 of \(136, 64\)"),
        ("int8", "FP8", {}, "weight must be torch.int8"),
        ("fp8", "W8A8", {}, "weight must be torch.float8_e4m3fn"),
    ],
)
def test_what_compressed_tensors_writes_of_another_kind(kind, preset, changes, reason):
    with pytest.raises(RuntimeError, match=reason):
        empty(kind).load_state_dict(by_compressed_tensors(preset, **changes)[0], strict=False)


@EACH_FORMAT
@pytest.mark.parametrize("assign", [False, True], ids=["copied", "assigned"])
def test_its_own_state_dict_comes_back_whole(kind, assign):
    checkpoint, exact = stored(kind)
    model = nn.Sequential(empty(kind, device="meta" if assign else DEVICE))
    model.load_state_dict({f"0.{key}": x for key, x in checkpoint.items()}, assign=assign)
    assert_same_bits(copy.deepcopy(model)[0].state_dict(), checkpoint)
    assert_computes(model, exact, checkpoint["bias"])


def test_block_fp8_as_deepseek_names_it():
    checkpoint, exact = stored("fp8", "block", torch.float32)
    checkpoint["weight_scale_inv"] = checkpoint.pop("weight_scale")
    (layer := empty("fp8")).load_state_dict(checkpoint)
    assert_computes(layer, exact, checkpoint["bias"])
    assert "weight_scale_inv" in checkpoint  # The caller's dict is left alone.


def test_one_scale_with_no_dimensions_in_another_dtype_beside_an_input_scale():
    checkpoint, exact = stored("fp8", "tensor", torch.float16)
    checkpoint |= {"weight_scale": checkpoint["weight_scale"][0], "input_scale": torch.ones(1)}
    (layer := empty("fp8")).load_state_dict(checkpoint)
    assert_computes(layer, exact, checkpoint["bias"])


@pytest.mark.parametrize(
    "kind, change, reason",
    [
        ("int4", {"weight_g_idx": torch.zeros(K)}, "it has weight_g_idx"),
        ("int4", {"qweight": torch.zeros(1), "qzeros": torch.zeros(1)}, "qweight, qzeros"),
        ("int4", {"weight_shape": torch.tensor([N, K - 3])}, r"weight_shape must be \[136, 256\]"),
        ("int4", {"weight_scale": torch.ones(N, 3)}, "scale must be"),
        ("int4", {"weight_scale": torch.ones(N, 8, dtype=torch.uint8)}, "must be of floats"),
        ("int8", {"input_transform.weight": torch.eye(K)}, "it has input_transform.weight"),
        ("int8", {"weight_zero_point": torch.zeros(N, 1)}, "it has weight_zero_point"),
        ("int8", {"weight_packed": torch.zeros(N, K // 4).int()}, "both weight_packed and weight"),
        ("fp8", {"weight": torch.zeros(N, K, dtype=BF16)}, "got torch.bfloat16"),
        ("fp8", {"weight_scale_inv": torch.ones(2, 2)}, "both weight_scale_inv and weight_scale"),
    ],
)
def test_another_kind_is_refused_even_if_not_strict_and_nothing_changes(kind, change, reason):
    model = nn.ModuleDict({"proj": empty(kind)})
    before = copy.deepcopy(model.state_dict())
    checkpoint = {f"proj.{key}": x for key, x in (stored(kind)[0] | change).items()}
    with pytest.raises(RuntimeError, match=f"proj: .*{reason}"):
        model.load_state_dict(checkpoint, strict=False)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("key", ["activation_scale", "input_scale_ub", "k_scale"])
def test_a_scale_for_activations_or_for_the_cache_is_not_needed(key):
    checkpoint, exact = stored("fp8", "block", torch.float32)
    (layer := empty("fp8")).load_state_dict(checkpoint | {key: torch.tensor(0.3)})
    assert_computes(layer, exact, checkpoint["bias"])


def transformed(*locations):
    """What compressed-tensors puts in config.json."""
    transform = pytest.importorskip("compressed_tensors.transform")
    places = [transform.TransformArgs(targets=["Linear"], location=x) for x in locations]
    scheme = transform.TransformScheme(type="hadamard", apply=places)
    config = transform.TransformConfig(config_groups={"v": scheme}).model_dump(mode="json")
    return {"quantization_config": {"transform_config": config}}


@EACH_FORMAT
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_config_with_rotations_at_run_time_is_refused(kind, side):
    config = transformed(f"weight_{side}", side)
    for form in (config, config["quantization_config"], SimpleNamespace(to_dict=lambda: config)):
        with pytest.raises(RuntimeError, match=f"transform_config rotates each {side}"):
            empty(kind, config=form)


def test_rotations_that_lie_in_the_weights_alone_load():
    checkpoint, exact = stored("int4")
    layer = empty("int4", config=transformed("weight_input", "weight_output"))
    layer.load_state_dict(checkpoint)
    assert_computes(layer, exact, checkpoint["bias"])


def test_a_config_is_no_path():
    with pytest.raises(TypeError, match="config must be what config.json holds"):
        empty("int4", config="config.json")


def test_a_rotation_that_one_layer_holds_keeps_the_next_from_loading():
    model = nn.ModuleList([empty("int4"), empty("int4")])
    before = copy.deepcopy(model.state_dict())
    checkpoint = {f"{i}.{key}": x for i in "01" for key, x in stored("int4")[0].items()}
    with pytest.raises(RuntimeError, match="v_input.weight.*may share that rotation"):
        model.load_state_dict(checkpoint | {"0.v_input.weight": torch.eye(K)}, strict=False)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("key", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("n, k, size", [(192, 192, 96), (288, 180, 96), (160, 160, 80)])
def test_a_scale_that_fits_other_blocks_too_needs_the_config(n, k, size, key):
    weight, scale, exact = quantised_weight("fp8", "block", n, k)
    make = partial(layer_of(module_of("fp8")), k, n, False, DEVICE)
    with pytest.raises(RuntimeError, match=f"fits blocks of {size} as well as of 128"):
        make().load_state_dict({"weight": weight, key: scale})
    layer = make(config={"weight_block_size": [128, 128]})
    layer.load_state_dict({"weight": weight, key: scale})
    assert_right(lambda input, **_: layer(input), randn(3, k), None, None, exact)


@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": {"weight_block_size": [96, 128]}},
        {"config_groups": {"group_0": {"weights": {"block_structure": [96, 96]}}}},
    ],
)
def test_a_config_with_other_blocks_is_refused(config):
    with pytest.raises(RuntimeError, match=r"only blocks of \[128, 128\], and the config has \[96"):
        empty("fp8", config=config)


def test_a_checkpoint_may_come_in_shards():
    (checkpoint, exact), layer = stored("int4", 64), empty("int4")
    for key, x in checkpoint.items():
        assert layer.load_state_dict({key: x}, strict=False).missing_keys
    assert_computes(layer, exact, checkpoint["bias"])


def test_a_layer_that_was_loaded_in_inference_mode_without_its_shape_is_whole_and_trains():
    checkpoint, layer = stored("int4")[0], empty("int4", device="meta").to_empty(device=DEVICE)
    layer.weight_shape.zero_()
    with torch.inference_mode():
        layer.load_state_dict({key: x for key, x in checkpoint.items() if key != "weight_shape"})
    assert_same_bits(layer.state_dict(), checkpoint)
    layer(x := randn(2, K, requires_grad=True)).sum().backward()
    assert x.grad.any()


@EACH_FORMAT
def test_a_change_of_dtype_reaches_only_the_bias(kind):
    checkpoint, _ = stored(kind, dtype=torch.float32)
    (layer := empty(kind)).load_state_dict(checkpoint)
    layer.to("cpu", torch.float16).bfloat16().type(torch.float64)
    assert_same_bits(layer.state_dict(), checkpoint | {"bias": checkpoint["bias"].half().double()})
    assert all(x.is_meta for x in layer.to("meta", BF16).state_dict().values())


@pytest.mark.parametrize("kind, options", [("int4", {"group_size": 64}), *slow(("fp8", {}))])
def test_from_linear_quantises_the_weight_and_trains_the_same_bias(kind, options):
    module, plain = module_of(kind), nn.Linear(K, 24, device=DEVICE, dtype=BF16).eval()
    layer = layer_of(module).from_linear(plain, **options)
    assert torch.equal(layer.weight_scale, module.quantize(plain.weight, **options)[1])
    assert [*layer.parameters()] == [plain.bias] and not layer.training
    result, wanted = layer(x := randn(5, K)), plain(x)
    assert (result - wanted).norm() < 0.1 * wanted.norm()
    result.sum().backward()
    assert (plain.bias.grad == 5).all()
    plain.register_forward_hook(print)
    with pytest.raises(TypeError, match="has hooks"):
        layer_of(module).from_linear(plain)


def test_an_int4_layer_needs_whole_words():
    with pytest.raises(ValueError, match="a multiple of 8, got 100"):
        layer_of(module_of("int4"))(100, 8)
