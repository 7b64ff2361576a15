"""Smoothing is folded wherever that leaves the float output unchanged, and nowhere else."""

import pytest
import torch
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

import narrowbit
from narrowbit._calibration import calibrate, smoothing
from narrowbit._calibration.folds import find_folds
from narrowbit._calibration.inputs import Batch
from narrowbit._calibration.norms import Norm
from narrowbit._calibration.recipe import smoothed_tensors
from narrowbit._calibration.running import evaluating
from narrowbit._calibration.verification import verified_folds
from narrowbit._nn import SCHEMES
from narrowbit._selection.layers import select_layers
from tiny_models import relative_error, tiny_model, token_ids

INT8 = SCHEMES["int8"]


@pytest.fixture
def strong_factors(monkeypatch):
    """Makes the search return factors far from 1, which random weights would not call for."""

    def search(fold, trials, schemes):
        factors = torch.where(fold.free, torch.randn(len(fold.free)).exp(), 1.0)
        return smoothing.Smoothing(0.5, factors, dict.fromkeys(trials, 0.0))

    monkeypatch.setitem(calibrate.__globals__, "search_smoothing", search)


def smooth_in_float(model, inputs):
    """Applies a recipe without quantizing, and returns the last names of the smoothed layers."""
    layers = select_layers(model, INT8, None).layers
    recipe = calibrate(model, layers, INT8, [inputs], None, lambda *_: None)
    for name, value in recipe.float_values.items():
        model.get_parameter(name).copy_(value)
    for name, layer in layers.items():
        own = recipe.layers[name]
        weight, bias = smoothed_tensors(layer, own.input_factors, own.output_factors)
        layer.weight.copy_(weight if isinstance(layer, nn.Linear) else weight.T)
        if bias is not None:
            layer.bias.copy_(bias)
    smoothed = [name for name, own in recipe.layers.items() if own.input_factors is not None]
    return {name.rpartition(".")[2] for name in smoothed}, len(smoothed)


@pytest.mark.parametrize(
    ("architecture", "attention", "count"),
    [
        ("llama", "sdpa", 14),  # grouped heads
        ("llama", "eager", 14),
        ("qwen2", "sdpa", 14),  # a bias on v_proj
        ("qwen3", "sdpa", 14),  # norms on queries and keys
        ("gemma", "sdpa", 14),  # gains of 1 + w
        ("phi3", "sdpa", 8),  # fused projections
        ("gpt_neox", "sdpa", 6),  # interleaved fused projections; not after the GELU
        ("gpt2", "sdpa", 6),  # Conv1D and LayerNorm; not after the GELU
        ("opt", "sdpa", 12),  # through a ReLU
        ("bert", "sdpa", 2),  # every norm also feeds the residual
        ("mixtral", "sdpa", 8),
    ],
)
@pytest.mark.usefixtures("strong_factors")
@torch.no_grad()
def test_smoothing_leaves_the_float_output_unchanged(architecture, attention, count, device):
    model = tiny_model(architecture, attn_implementation=attention).to(device)
    unseen = token_ids(3, 17, seed=1, device=device)
    expected = model(unseen)[0]
    assert smooth_in_float(model, token_ids())[1] == count
    assert relative_error(model(unseen)[0], expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["llama", "gemma"])
@pytest.mark.usefixtures("strong_factors")
@torch.no_grad()
def test_16_bit_models_are_smoothed_as_fully(architecture, dtype, device):
    model, ids = tiny_model(architecture, dtype=dtype).to(device), token_ids(device=device)
    expected = model(ids).logits
    assert smooth_in_float(model, ids)[1] == 14
    assert relative_error(model(ids).logits, expected) < 3 * torch.finfo(dtype).eps


class Block(nn.Module):
    """A norm and two layers, wired by a function."""

    def __init__(self, wiring):
        super().__init__()
        self.norm, self.a, self.b = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        nn.init.normal_(self.norm.bias)
        self.wiring = wiring

    def forward(self, input):
        return self.wiring(self, self.norm(input), input)


def in_place_shift(block, normed, input):
    normed[:, :4].add_(1)
    return block.a(normed) + block.b(input)


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        pytest.param(lambda m, n, x: m.b(m.a(n)), {"a", "b"}, id="chain"),
        pytest.param(lambda m, n, x: m.b(m.a(n).tanh()), {"a"}, id="nonlinearity"),
        pytest.param(lambda m, n, x: n + m.b(m.a(n)), {"b"}, id="residual"),
        pytest.param(lambda m, n, x: m.a(n * n) + m.b(x), set(), id="square"),
        pytest.param(lambda m, n, x: m.a(n) + m.b(n.flip(1)), set(), id="unknown operation"),
        pytest.param(lambda m, n, x: m.a(n[:, [7, 0, 1, 1, 3, 4, 5, 6]]) + m.b(n), {"a", "b"}),
        pytest.param(lambda m, n, x: m.a(n) + m.a(x) + m.b(x), set(), id="shared layer"),
        pytest.param(lambda m, n, x: m.a(n.T) + m.b(x), set(), id="channels become rows"),
        pytest.param(lambda m, n, x: m.a(n) + m.b(x) * m.norm.weight, set(), id="gain reused"),
        pytest.param(lambda m, n, x: m.a(n) if x.sum() < 1e3 else m.b(n), set(), id="idle branch"),
        pytest.param(in_place_shift, {"a"}, id="half of the channels"),
    ],
)
@pytest.mark.usefixtures("strong_factors")
@torch.no_grad()
def test_only_sound_folds_are_made(wiring, expected):
    model = Block(wiring)
    unseen = torch.randn(8, 8) + 100
    output = model(unseen)
    assert smooth_in_float(model, torch.randn(8, 8))[0] == expected
    assert relative_error(model(unseen), output) < 1e-4


def test_the_probe_catches_a_use_that_tracing_cannot_see():
    def wiring(block, normed, input):
        with torch._C.DisableTorchFunction():  # as a C++ extension would
            hidden = normed.sin()
        return block.b(block.a(normed)) + hidden

    model, probe = Block(wiring), Batch((torch.randn(4, 8),), {})
    with evaluating(model):
        folds = find_folds(model, {"a": model.a, "b": model.b}, probe)
        assert [fold.source for fold in folds] == ["norm", "a"]
        assert [fold.source for fold in verified_folds(model, folds, probe)] == ["a"]


def test_a_hidden_use_of_a_weight_is_an_error():
    model = Block(lambda m, n, x: m.a(n) + x @ m.b.weight.float())
    with pytest.raises(ValueError, match="weight of `b` is used outside"):
        narrowbit.quantize(model, "int8", calibration=[torch.randn(4, 8)])


def test_a_gain_of_1_plus_w_is_folded_as_such():
    module = GemmaRMSNorm(1)
    nn.init.ones_(module.weight)
    values, exact = Norm(module, 1.0).divided(torch.tensor([4.0]))
    assert (values["weight"].item(), exact.item()) == (-0.5, 4.0)


def test_factors_absorb_the_rounding_of_a_16_bit_gain():
    module = nn.RMSNorm(4, dtype=torch.float16)
    module.weight.data = torch.tensor([1.0, 0.0, 60000.0, 1e-7], dtype=torch.float16)
    values, exact = Norm(module, 0.0).divided(torch.tensor([3.0, 3.0, 0.1, 100.0]))
    torch.testing.assert_close(values["weight"] * exact, module.weight.float(), rtol=1e-6, atol=0)
    assert exact[0] != 3
    assert exact[1:].tolist() == [3, 1, 1]  # the last two would overflow and vanish


@pytest.mark.parametrize("gain", [1, 20, 100, 1000])
@pytest.mark.parametrize("norm_class", [GemmaRMSNorm, nn.RMSNorm])
@pytest.mark.usefixtures("strong_factors")
@torch.no_grad()
def test_a_large_bf16_gain_is_not_taken_for_the_other_kind(norm_class, gain):
    model = nn.Sequential(norm_class(64), nn.Linear(64, 64)).bfloat16()
    model[0].weight.uniform_(0.5 * gain, 1.5 * gain)
    input = torch.randn(32, 64, dtype=torch.bfloat16)
    expected = model(input)
    _, smoothed = smooth_in_float(model, input)
    assert smoothed or gain > 20
    assert relative_error(model(input), expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.usefixtures("strong_factors")
@torch.no_grad()
def test_a_probe_of_zeros_identifies_no_norm():
    model = nn.Sequential(GemmaRMSNorm(8), nn.Linear(8, 8))
    nn.init.uniform_(model[0].weight)
    assert smooth_in_float(model, torch.zeros(4, 8)) == (set(), 0)


@torch.no_grad()
def test_a_fold_must_hold_on_the_branch_that_a_later_input_takes():
    class Switched(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = nn.LayerNorm(64), nn.Linear(64, 64)
            self.norm.weight[:4] = 50

        def forward(self, x, residual):
            hidden = self.norm(x)
            return self.layer(hidden) + hidden if residual else self.layer(hidden)

    x = torch.randn(128, 64)
    assert narrowbit.quantize(Switched(), "int8", calibration=[(x, False)]).norm.weight[0] != 50
    model = Switched()
    expected = model(x, True)
    narrowbit.quantize(model, "int8", calibration=[(x, False), (x, False), (x, True)])
    assert (model(x, True) - expected).norm() < 0.03 * expected.norm()
