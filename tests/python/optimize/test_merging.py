"""Several linear layers as one product."""

import io
import weakref

import pytest
import torch
from torch import nn

from narrowbit import QuantizedLinear
from narrowbit._nn.schemes import SCHEMES, eight_bit_scheme, four_bit_scheme
from narrowbit._optimize.projection import Projection
from narrowbit._optimize.snapshot import Snapshot
from tiny_models import relative_error

_WIDTH = 128
_SIZES = (256, 128, 128)
_NEVER_MERGED = ("nf4", "fp4", "int8-static", "fp8-static")
_PER_TENSOR = eight_bit_scheme(torch.float8_e4m3fn, "tensor", "token")


def make_layers(schemes, sizes=_SIZES, device="cpu"):
    layers = nn.ModuleList()
    for scheme, size in zip(schemes, sizes, strict=True):
        layer = nn.Linear(_WIDTH, size, device=device)
        if scheme is not None:
            scale = 0.03 if "static" in str(getattr(scheme, "name", scheme)) else None
            layer = QuantizedLinear.from_float(layer, scheme, input_scale=scale)
        layers.append(layer)
    return layers.requires_grad_(False)


def products(projection, layers, tokens=5):
    """How many it runs, once its outputs are known to be the layers'."""
    input = torch.randn(2, tokens, _WIDTH, device=layers[0].weight.device)
    outputs = projection.of_floats(input)
    for layer, output in zip(layers, outputs, strict=True):
        assert relative_error(output, layer(input)) < 1e-4
    return len({output.untyped_storage().data_ptr() for output in outputs})


def saved(layers):
    file = io.BytesIO()
    torch.save(layers.state_dict(), file)
    return file.getvalue()


@pytest.mark.parametrize("scheme", [None, *SCHEMES, four_bit_scheme("nf4", 64)], ids=str)
def test_one_product_and_the_same_state(scheme, device):
    layers = make_layers([scheme] * 3, device=device)
    before, parameters = saved(layers), list(layers.parameters())
    projection = Projection(*layers)
    assert products(projection, layers) == (3 if scheme in _NEVER_MERGED else 1)
    assert projection.quantize == (SCHEMES[scheme].dtype if scheme in ("int8", "fp8") else None)
    assert saved(layers) == before
    assert all(old is new for old, new in zip(parameters, layers.parameters(), strict=True))


@pytest.mark.parametrize(("scheme", "count"), [("int4", 3), ("int8", 1)])
def test_a_large_4_bit_weight_is_never_dequantized_whole(scheme, count, device, monkeypatch):
    monkeypatch.setattr("narrowbit._optimize.projection._LARGE_WEIGHT", _WIDTH * max(_SIZES))
    layers = make_layers([scheme] * 3, device=device)
    projection = Projection(*layers)
    assert products(projection, layers, tokens=48) == 1
    assert products(projection, layers, tokens=49) == count


@pytest.mark.parametrize(
    ("schemes", "options", "count", "shares_codes"),
    [
        (["int8", "int8", "int8-weight"], {}, 2, False),
        (["int8", None, "fp8"], {}, 3, False),
        ([_PER_TENSOR] * 3, {}, 3, True),
        (["fp8"] * 3, {"sizes": (128, 128, 12)}, 2, True),
        (["fp8-block"] * 3, {"sizes": (104, 104, 128)}, 3, False),
    ],
)
def test_layers_that_run_apart(schemes, options, count, shares_codes):
    layers = make_layers(schemes, **options)
    projection = Projection(*layers)
    assert products(projection, layers) == count
    assert (projection.quantize is not None) == shares_codes


def test_a_layer_that_is_given_twice():
    layers = make_layers([None] * 3)
    layers[2] = layers[1]
    assert products(Projection(*layers), layers) == 3


def test_there_is_one_copy_for_as_long_as_the_layers_use_it(device):
    layers = make_layers(["fp8"] * 3, device=device)
    old = weakref.ref(layers[0].weight.untyped_storage())
    projection, snapshot = Projection(*layers), Snapshot(layers)
    assert old() is None
    assert layers[1].weight.data_ptr() == layers[0].weight.data_ptr() + 256 * _WIDTH
    assert products(Projection(*layers), layers) == 1
    layers.load_state_dict(make_layers(["fp8"] * 3).state_dict())
    assert snapshot.is_current()
    assert products(projection, layers) == 1

    merged = projection._products[0]._whole
    layers.load_state_dict(make_layers(["fp8"] * 3, device=device).state_dict(), assign=True)
    assert merged() is None
    assert not snapshot.is_current()
    assert products(projection, layers) == 3


def test_a_layer_that_two_projections_share_stays_where_it_is():
    first, second = make_layers([None] * 3), make_layers([None] * 3)
    second[0] = first[0]
    projection, snapshot = Projection(*first), Snapshot(first)
    assert products(Projection(*second), second) == 2
    assert snapshot.is_current()
    assert products(projection, first) == 1


def test_memory_that_is_shared_with_other_processes_stays_so():
    layers = make_layers([None] * 3)
    merged = Projection(*layers)._products[0]._whole
    assert products(Projection(*layers.share_memory()), layers) == 3
    assert all(parameter.is_shared() for parameter in layers.parameters())
    assert merged() is None


def test_layers_that_were_made_in_inference_mode():
    with torch.inference_mode():
        layers = make_layers(["int8"] * 3)
    assert products(Projection(*layers), layers) == 1


def test_a_layer_that_is_left_alone_frees_its_partners():
    layers = make_layers([None] * 3)
    merged = Projection(*layers)._products[0]._whole
    layers[0], layers[1] = (QuantizedLinear.from_float(layer, "int8") for layer in layers[:2])
    assert merged() is not None
    assert products(Projection(*layers.requires_grad_(False)), layers) == 2
    assert merged() is None
