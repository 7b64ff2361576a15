"""Error compensation, activation-aware scaling, and the replay of blocks that feeds them."""

import copy
import gc

import pytest
import torch
from torch import nn

import narrowbit
from narrowbit import ops
from narrowbit._calibration import four_bit, study_model
from narrowbit._calibration.blocks import Recording, blocks_of
from narrowbit._calibration.compensation import Curvature, round_weight
from narrowbit._calibration.even_sample import EvenSample
from narrowbit._calibration.inputs import Batch
from narrowbit._calibration.moments import Moments, gather_moments
from narrowbit._nn import SCHEMES
from narrowbit._quantize import quantize_with_report
from narrowbit._selection.layers import select_layers
from tiny_models import relative_error, tiny_model, token_ids

INT4 = SCHEMES["int4"]


def correlated_rows(count, width):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(width, width, generator=generator) / torch.arange(1, width + 1)[:, None]
    sizes = torch.randn(width, generator=generator).exp()
    return torch.randn(count, width) @ mixing * sizes


def decoded(rounded, group_size):
    shape = len(rounded.packed), 8 * rounded.packed.shape[1]
    return ops.dequantize_4bit(
        ops.FourBitTensor("int4", shape, *vars(rounded).values(), group_size)
    )


def textbook_gptq(weight, hessian, steps, order):
    """Frantar et al., equations 2 and 3: one column at a time, with the inverse updated."""
    weight, inverse = weight.double().clone(), hessian.double().inverse()
    result = torch.empty_like(weight)
    for j in order.tolist():
        result[:, j] = (weight[:, j] / steps[:, j]).round().clamp(-8, 7) * steps[:, j]
        weight -= torch.outer((weight[:, j] - result[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return result


@pytest.mark.parametrize("is_scaled", [False, True])
def test_codes_are_those_of_the_papers_algorithm(device, is_scaled):
    rows, weight = correlated_rows(600, 160), torch.randn(70, 160)
    factors = torch.randn(160).mul(0.3).exp() if is_scaled else torch.ones(160)
    curvature = Curvature.of(Moments((rows.T @ rows).to(device), len(rows)))
    rounded = round_weight(weight.to(device), factors, curvature, 32)

    # The damped moments that the factorisation stands for, of the divided input.
    order, feedback = curvature.order.cpu(), curvature.feedback.cpu().double()
    damped = torch.empty(160, 160, dtype=torch.float64)
    damped[order[:, None], order] = feedback.T * curvature.importance.cpu()[order] @ feedback
    given = (rows.T @ rows).double()
    off_diagonal = ~torch.eye(160, dtype=torch.bool)
    unit = given[0, 1] / damped[0, 1]
    assert relative_error(unit * damped[off_diagonal], given[off_diagonal]) < 1e-3
    assert (unit * damped.diagonal() > given.diagonal()).all()

    steps = rounded.scales.repeat_interleave(32, dim=1).double()
    expected = textbook_gptq(weight * factors, damped / factors / factors[:, None], steps, order)
    # One tie that falls the other way changes the rest of its row.
    agrees = torch.isclose(decoded(rounded, 32).double(), expected, atol=1e-5).all(dim=1)
    assert agrees.sum() >= 66


def test_compensation_lowers_the_error_on_other_inputs(backend):
    seen, unseen = correlated_rows(4000, 128).chunk(2)
    model = nn.Sequential(nn.Linear(128, 96))
    plain = narrowbit.quantize(copy.deepcopy(model), "int4")
    calibrated = narrowbit.quantize(copy.deepcopy(model).to(backend), "int4", calibration=[seen])
    expected = model(unseen) - model[0].bias
    errors = [
        relative_error(one.cpu()(unseen) - model[0].bias, expected) for one in (plain, calibrated)
    ]
    assert errors[1] < 0.6 * errors[0]


def test_clipping_beats_the_full_range_even_without_moments():
    weight = torch.randn(64, 128)
    rounded = round_weight(weight, torch.ones(128), Curvature.flat(128, weight.device), 128)
    plain = ops.dequantize_4bit(ops.quantize_4bit(weight, "int4", block_size=128))
    assert relative_error(decoded(rounded, 128), weight) < 0.95 * relative_error(plain, weight)


def test_scaling_protects_loud_channels_that_nothing_can_make_up_for(monkeypatch):
    model = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256, bias=False))
    model[0].weight.data[::64] = 30
    model[1].weight.data.normal_()
    seen, unseen = torch.randn(2, 2000, 128)

    def error():
        quantized = copy.deepcopy(model)
        report = quantize_with_report(quantized, "int4", calibration=[seen])
        return relative_error(quantized(unseen), model(unseen)), report

    scaled, report = error()
    assert (list(report.smoothed), report.compensated) == (["1"], ["1"])
    monkeypatch.setattr("narrowbit._calibration.protection.ALPHAS", ())
    assert scaled < 0.95 * error()[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_models_improve_and_round_trip(architecture, dtype, device, tmp_path):
    model = tiny_model(architecture, dtype=dtype).to(device)
    ids = token_ids(4, 64, seed=9, device=device)
    plain = narrowbit.quantize(copy.deepcopy(model), "int4")
    calibrated = narrowbit.quantize(copy.deepcopy(model), "int4", calibration=[token_ids(32, 64)])
    expected, found = model(ids).logits, calibrated(ids).logits
    assert relative_error(found, expected) < relative_error(plain(ids).logits, expected)
    layers = [one for one in calibrated.modules() if isinstance(one, narrowbit.QuantizedLinear)]
    assert {layer.weight_scale.dtype for layer in layers} == {dtype}
    narrowbit.save(calibrated, tmp_path / "saved")
    assert torch.equal(narrowbit.load(tmp_path / "saved").to(device)(ids).logits, found)


@pytest.mark.parametrize("rows", [torch.zeros(4, 64), torch.ones(1, 64), torch.full((4, 64), 1e30)])
def test_useless_data_leaves_a_sound_layer(rows):
    model = nn.Sequential(nn.Linear(64, 16))
    model[0].weight.data[3] = 0
    quantized = narrowbit.quantize(copy.deepcopy(model), "int4", calibration=[rows])
    assert relative_error(quantized[0].dequantize(), model[0].weight) < 0.15
    assert not quantized[0].dequantize()[3].any()


class Tangled(nn.Module):
    """A skip connection, a write between blocks, a block run twice, and one outside a list."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(4))
        self.last = nn.Linear(32, 32)

    def forward(self, input):
        first = self.blocks[0](input)
        second = self.blocks[1](first)
        second *= 3
        third = self.blocks[2](self.blocks[3](self.blocks[2](second)))
        return self.last(first) + third


def padded_batch():
    mask = torch.ones(3, 20, dtype=torch.int64)
    mask[1, 12:] = 0
    return Batch((), {"input_ids": token_ids(3, 20), "attention_mask": mask})


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "bert", "t5", None])
@torch.no_grad()
def test_replayed_blocks_see_what_they_saw_in_the_model(architecture):
    model = Tangled() if architecture is None else tiny_model(architecture)
    batches = [padded_batch(), Batch((token_ids(2, 9, seed=1),), {"use_cache": True})]
    if architecture is None:
        batches = [Batch((torch.randn(count, 32),), {}) for count in (5, 7)]
    elif architecture == "t5":
        batches = [Batch((), {**batches[0].kwargs, "decoder_input_ids": token_ids(3, 7)})]
    layers = select_layers(model, INT4, None).layers
    recording = Recording(model, layers)

    def run_whole(masks):
        with recording.hooked():
            for batch in recording.following(batches):
                masks[:] = batch.token_masks(model)
                batch.run(model)

    expected, found = gather_moments(layers, run_whole), {}
    for block in recording.order:
        own = {name: layers[name] for name in recording.blocks[block]}
        found |= gather_moments(own, lambda masks, block=block: recording.replay(block, masks))
    assert found.keys() == expected.keys() == layers.keys()
    for name, moments in found.items():
        assert moments.rows == expected[name].rows
        torch.testing.assert_close(moments.products, expected[name].products)


def test_one_blocks_statistics_are_held_at_a_time(monkeypatch):
    model, held = tiny_model(num_hidden_layers=4), []

    def gather(layers, run):
        held.append(sum(type(one) in (Moments, Curvature) for one in gc.get_objects()))
        return gather_moments(layers, run)

    monkeypatch.setattr(four_bit, "gather_moments", gather)
    gc.collect()
    narrowbit.quantize(model, "int4", calibration=[token_ids()])
    assert held == [0] * 4


@torch.no_grad()
def test_only_the_first_blocks_input_is_recorded():
    model = tiny_model(num_hidden_layers=4)
    recording = Recording(model, select_layers(model, INT4, None).layers)
    with recording.hooked():
        for batch in recording.following([Batch((token_ids(2, 24),), {})]):
            batch.run(model)
    ((only,),) = recording._samples
    leaves = [leaf for leaves, _ in only.calls.values() for leaf in leaves]
    assert len({leaf for leaf in leaves if getattr(leaf, "shape", ()) == (2, 24, 64)}) == 1


def test_blocks_are_the_elements_of_the_outermost_lists():
    names = ["blocks.0.0", "blocks.1.0", "last"]
    assert list(blocks_of(Tangled(), names)) == ["blocks.0", "blocks.1", "last"]


@pytest.mark.parametrize("count", [3, 8, 28, 50, 1000])
def test_steps_are_sampled_from_first_to_last(count):
    sample = EvenSample()
    for step in range(count):
        sample.offer(lambda step=step: step)
    steps = [*sample, count]
    assert (steps[0], len(steps) - 1) == (0, min(count, 8))
    assert torch.tensor(steps).diff().max() <= max(count / 4, 1)


def test_float_layers_take_their_share_of_the_factors():
    model, ids = tiny_model("qwen2"), token_ids(4, 32)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight[::8] *= 50
    layers = select_layers(model, INT4, None).layers
    name = "model.layers.0.self_attn.o_proj"
    study = study_model(model, layers, {name: [INT4]}, [ids], None, lambda *_: None)
    assert sorted(study.recipe({name: INT4}).float_values) == [
        f"model.layers.0.self_attn.v_proj.{key}" for key in ("bias", "weight")
    ]
    expected = model(ids).logits
    plan = {"version": 1, "rules": [{"pattern": name, "scheme": "int4"}]}
    narrowbit.quantize(model, plan, calibration=[ids])
    assert relative_error(model(ids).logits, expected) < 0.1
