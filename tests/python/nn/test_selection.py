"""Which layers stay float, and why."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

from narrowbit import QuantizedLinear
from narrowbit._quantize import quantize_with_report
from tiny_models import relative_error, tiny_model, token_ids


def linears(*names):
    return nn.ModuleDict({name: nn.Linear(8, 8) for name in names})


def kept_float(model, **options):
    report = quantize_with_report(model, "fp8", **options)
    for name in report.kept_float:
        assert not isinstance(model.get_submodule(name), QuantizedLinear)
    return report.kept_float


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("mlp.gate", {"1.mlp.gate", "11.mlp.gate"}),
        ("1.mlp", {"1.mlp.gate", "1.mlp.gate_up_proj"}),
        ("11.*_proj", {"11.mlp.gate_up_proj"}),
    ],
)
def test_skip_matches_whole_components(entry, expected):
    blocks = {
        index: nn.ModuleDict({"mlp": linears("gate", "gate_up_proj")}) for index in ("1", "11")
    }
    assert kept_float(nn.ModuleDict(blocks), skip=[entry]).keys() == expected


def test_heads_and_routers_stay_float():
    assert kept_float(tiny_model("gpt_neox")).popitem()[1] == "output head"
    classifier = transformers.AutoModelForSequenceClassification.from_config(tiny_model().config)
    assert kept_float(classifier) == {"score": "output head"}
    experts = linears("gate", "shared_expert_gate", "gate_proj")
    experts["experts"] = linears("gate", "up")
    assert kept_float(experts) == {"gate": "expert router", "shared_expert_gate": "expert router"}


def test_tied_weights_stay_tied():
    model = linears("decode", "other")
    model["embed"] = nn.Embedding(8, 8)
    model["decode"].weight = nn.Parameter(model["embed"].weight.data)
    assert kept_float(model) == {"decode": "tied weight"}


def test_a_shared_layer_stays_shared_and_is_skipped_by_any_name():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, nn.Linear(8, 8), shared)
    assert kept_float(model, skip=["2"]).keys() == {"0"}
    assert kept_float(model) == {}
    assert isinstance(model[0], QuantizedLinear)
    assert model[0] is model[2]


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def hooked(layer):
    layer.register_forward_hook(lambda module, args, output: 2 * output)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(8, 8), "its own forward"),
        (lambda: hooked(nn.Linear(8, 8)), "hooks"),
        (lambda: parametrizations.weight_norm(nn.Linear(8, 8)), "computed from other tensors"),
        (lambda: prune.identity(nn.Linear(8, 8), "weight"), "computed from other tensors"),
        (lambda: nn.Linear(8, 8).double(), "float64"),
        (lambda: nn.LazyLinear(8), "not initialized"),
    ],
)
def test_a_layer_that_is_more_than_its_weight_stays_float(make, reason):
    assert reason in kept_float(nn.Sequential(nn.Linear(8, 8), make()))["1"]


def test_a_row_too_long_for_an_int32_sum_stays_float():
    model = nn.Sequential(nn.Linear(131072, 1), nn.Linear(131071, 1))
    assert quantize_with_report(model, "int8").kept_float.keys() == {"0"}


def test_a_layer_that_a_plain_list_refers_to_stays_float():
    model = linears("listed", "other")
    model.steps = [model["listed"]]
    assert kept_float(model).keys() == {"listed"}


def scaled_by_weight(layer, input):
    return input * layer.weight.float().mean()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.direct, self.helped, self.placed = (nn.Linear(8, 8) for _ in range(3))
        self.looped = nn.ModuleList([nn.Linear(8, 8)])
        nn.init.eye_(self.placed.weight)

    def forward(self, input):
        return self.placed(input.to(self.placed.weight.device)) + self.direct.weight.float().sum()

    def loop(self, input):
        return [input @ layer.weight.float() for layer in self.looped]

    def help(self, input):
        return scaled_by_weight(self.helped, input)


def test_a_weight_that_the_parent_reads_stays_float():
    assert kept_float(Reader()) == dict.fromkeys(
        ["direct", "helped", "looped.0"], "Reader uses its weight directly"
    )


class ScalesByWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.measured, self.other = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, input):
        return self.other(self.measured(input)) * self.measured.weight.shape[1] ** -0.5


@pytest.mark.parametrize(
    ("scheme", "floats"), [("int8", set()), ("nf4", {"measured"}), ("int4", {"measured"})]
)
def test_a_weight_whose_shape_is_read_is_never_packed(scheme, floats):
    model, input = ScalesByWidth(), torch.randn(4, 64)
    expected = model(input)
    assert quantize_with_report(model, scheme).kept_float.keys() == floats
    assert relative_error(model(input), expected) < 0.15


@torch.no_grad()
def test_pytorchs_transformer_works_on_its_fast_path(device):
    model = nn.Transformer(32, 4, 1, 1, 64, batch_first=True, device=device).eval()
    source, target = torch.randn(2, 2, 5, 32, device=device)
    expected = model(source, target)
    report = quantize_with_report(model, "int8")
    assert list(report.quantized) == ["decoder.layers.0.linear1", "decoder.layers.0.linear2"]
    assert relative_error(model(source, target), expected) < 0.02


@pytest.mark.parametrize(("architecture", "layer"), [("t5", ".wo"), ("mamba", ".dt_proj")])
@torch.no_grad()
def test_transformers_models_that_read_a_weight_still_work(architecture, layer):
    model, ids = tiny_model(architecture), token_ids()
    options = {"decoder_input_ids": ids} if architecture == "t5" else {}
    expected = model(ids, **options).logits
    assert sum(name.endswith(layer) for name in kept_float(model)) >= 2
    assert relative_error(model(ids, **options).logits, expected) < 0.08


class CastsToItsParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.mlp = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))

    def forward(self, input):
        ramp = torch.linspace(0, 1, 8)
        hidden = self.first(input + ramp.to(next(self.parameters()).dtype))
        return self.last(self.mlp(hidden + ramp.type_as(next(self.mlp.parameters()))))


def test_a_layer_whose_dtype_is_read_through_parameters_stays_float():
    model, input = CastsToItsParameters(), torch.randn(4, 8)
    expected = model(input)
    quantize_with_report(model, "int8")
    floats = [name for name, layer in model.named_modules() if type(layer) is nn.Linear]
    assert floats == ["first", "mlp.0"]
    torch.testing.assert_close(model(input), expected, atol=0.01, rtol=0)
