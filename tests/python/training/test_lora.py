"""PEFT's LoRA on quantized layers, against the same adapter on their dequantized weights."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

import narrowbit
from checkpoint.support import UP, output, quantized, saved, schemes
from narrowbit import QuantizedLinear
from narrowbit._nn.schemes import four_bit_scheme
from tiny_models import relative_error, tiny_model, token_ids

peft = pytest.importorskip("peft", reason="needs the peft package")
pytestmark = pytest.mark.filterwarnings("ignore:Merging LoRA rounds", "ignore:fan_in_fan_out")
families = pytest.mark.parametrize("scheme", ["int8-weight", "fp8-weight", "nf4", "int4"])


def config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options})


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def dequantized(model):
    floats = copy.deepcopy(model)
    for path in schemes(model):
        layer = model.get_submodule(path)
        plain = nn.Linear(layer.in_features, layer.out_features, bias=False)
        plain.weight.data, plain.bias = layer.dequantize(), copy.deepcopy(layer.bias)
        floats.set_submodule(path, plain)
    return floats


def losses(model, device="cpu", steps=4):
    ids, curve = token_ids(device=device), []
    optimizer = torch.optim.SGD([p for p in model.train().parameters() if p.requires_grad], lr=1)
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    model.eval()
    return curve


def bits(module):
    return {name: t.clone().view(torch.uint8) for name, t in module.state_dict().items()}


def same_bits(first, second):
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def one_layer(scheme, device="cpu", bias=True, **options):
    """A model of one wrapped layer, whose adapter is not zero."""
    layer = QuantizedLinear.from_float(nn.Linear(128, 40, bias, device=device), scheme)
    model = adapted(nn.Sequential(layer), init_lora_weights=False, **options)
    return model, layer


@families
def test_training_follows_that_of_the_dequantized_model(scheme, device):
    model = quantized(scheme=scheme).to(device)
    expected = losses(adapted(dequantized(model)), device)
    before = {path: bits(model.get_submodule(path)) for path in schemes(model)}
    curve = losses(adapted(model), device)
    assert curve[-1] < curve[0] - 0.1
    assert curve == pytest.approx(expected, rel=1e-3)
    for path, state in before.items():
        assert same_bits(bits(model.get_submodule(path).base_layer), state)


@pytest.mark.parametrize("scheme", ["int8", "fp8", "nf4"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_default_targets_train_save_and_load(scheme, architecture, device, tmp_path):
    folder = saved(quantized(architecture, scheme, dtype=torch.bfloat16), tmp_path / "base")
    model = adapted(narrowbit.load(folder, device_map=device), target_modules=None)
    untrained = output(model, device)
    losses(model, device, steps=2)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(
        narrowbit.load(folder, device_map=device), tmp_path / "adapter"
    )
    assert torch.equal(output(loaded, device), output(model, device))
    assert not torch.equal(output(loaded, device), untrained)
    with loaded.disable_adapter():
        assert torch.equal(output(loaded, device), untrained)


@pytest.mark.parametrize("reentrant", [False, True])
def test_preparing_turns_checkpointing_on_and_changes_no_gradient(reentrant, device):
    def model():
        return narrowbit.quantize(tiny_model(dtype=torch.bfloat16).to(device), "int4")

    options = {"use_reentrant": reentrant}  # by position, as PEFT has renamed the parameter
    prepared = adapted(peft.prepare_model_for_kbit_training(model(), True, options))
    calls = []
    prepared.base_model.model.get_submodule(UP).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    assert prepared.dtype == torch.bfloat16
    expected = losses(adapted(model()), device, steps=2)
    assert losses(prepared, device, steps=2) == pytest.approx(expected, rel=1e-3)
    assert len(calls) == 4  # each step runs the layer twice


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
def test_trainer_trains_and_resumes(tmp_path):
    folder = saved(quantized(scheme="nf4"), tmp_path / "base")
    data = [{"input_ids": ids, "labels": ids} for ids in token_ids()]

    def train(model, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            max_steps=4,
            save_steps=2,
            logging_steps=1,
            learning_rate=0.01,
            gradient_checkpointing=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(**options)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    curve = train(adapted(narrowbit.load(folder), task_type="CAUSAL_LM"))
    assert curve[-1] < curve[0] - 0.1
    resumed = train(
        adapted(narrowbit.load(folder), task_type="CAUSAL_LM"),
        resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-2"),
    )
    assert resumed == pytest.approx(curve, rel=1e-3)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        train(narrowbit.load(folder))


def test_the_adapter_methods_of_transformers(tmp_path):
    folder = saved(quantized(scheme="nf4"), tmp_path / "base")
    model, loaded = narrowbit.load(folder), narrowbit.load(folder)
    model.add_adapter(config())
    losses(model, steps=2)
    model.save_pretrained(tmp_path / "adapter")
    loaded.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(output(loaded), output(model))


@families
@pytest.mark.parametrize("safe", [False, True])
def test_merging_quantizes_the_sum_and_unmerging_restores_every_bit(scheme, safe, device):
    model, layer = one_layer(scheme, device, lora_bias=True)
    wrapper, before = model.base_model.model[0], bits(layer)
    weight = layer.dequantize() + wrapper.get_delta_weight("default")
    input = torch.randn(5, 128, device=device)
    expected = model(input)
    summed = nn.Linear(128, 40, device=device)
    summed.weight.data, summed.bias.data = weight, layer.bias + 2 * wrapper.lora_B.default.bias
    with pytest.warns(UserWarning, match="rounds each quantized weight again"):
        model.merge_adapter(safe_merge=safe)
    assert relative_error(model(input), QuantizedLinear.from_float(summed, scheme)(input)) < 0.01
    assert relative_error(model(input), expected) < 0.15
    model.unmerge_adapter()
    assert same_bits(bits(layer), before)
    assert torch.equal(model(input), expected)


@pytest.mark.filterwarnings("ignore:Already following adapters")
def test_adapters_merged_one_by_one_are_rounded_once():
    model, layer = one_layer("nf4")
    model.add_adapter("other", config(init_lora_weights=False))
    model.merge_adapter(["default", "other"])
    together = bits(layer)
    model.unmerge_adapter()
    model.merge_adapter(["default"])
    assert not same_bits(bits(layer), together)
    model.merge_adapter(["other"])
    assert same_bits(bits(layer), together)


@pytest.mark.parametrize("scheme", ["fp8-static", "nf4", "int4"])
def test_a_merged_model_is_an_ordinary_checkpoint(scheme, tmp_path):
    folder = saved(quantized(scheme=scheme, dtype=torch.bfloat16), tmp_path / "base")
    base = output(narrowbit.load(folder))
    model = adapted(narrowbit.load(folder), init_lora_weights=False)
    expected = output(model)
    with pytest.raises(ValueError, match="merge_and_unload"):
        narrowbit.save(model, tmp_path / "merged")
    loaded = narrowbit.load(saved(model.merge_and_unload(), tmp_path / "merged"))
    assert schemes(loaded) == schemes(narrowbit.load(folder))
    assert relative_error(output(loaded), expected) < 0.3 * relative_error(base, expected)
    assert torch.equal(output(narrowbit.load(folder)), base)


def test_merging_into_an_offloaded_model_is_refused(tmp_path):
    folder = saved(quantized(scheme="nf4"), tmp_path / "base")
    places = {"model": "disk", "lm_head": "cpu"}
    model = narrowbit.load(folder, device_map=places, offload_folder=tmp_path / "offload")
    model = adapted(model, init_lora_weights=False)
    with pytest.raises(ValueError, match="offloaded"):
        model.merge_and_unload()


def test_a_merge_that_fails_changes_nothing():
    model, layer = one_layer("nf4")
    before = bits(layer)
    model.base_model.model[0].lora_A.default.weight.data[0, 0] = float("nan")
    with pytest.raises(ValueError, match="adapter 'default' holds inf or NaN"):
        model.merge_adapter()
    assert same_bits(bits(layer), before)
    assert not model.base_model.model[0].merged
    with pytest.warns(UserWarning, match="lora_bias=True"):
        model, _ = one_layer("nf4", bias=False, lora_bias=True)
    with pytest.raises(ValueError, match="has lora_bias, but its layer has no bias"):
        model.merge_adapter()


def test_int4_with_zero_points_trains_but_does_not_merge():
    layer = QuantizedLinear(128, 40, scheme=four_bit_scheme("int4", 128, symmetric=False))
    model = adapted(nn.Sequential(layer), init_lora_weights=False)
    model(torch.randn(3, 128)).sum().backward()
    assert model.base_model.model[0].lora_A.default.weight.grad.any()
    with pytest.raises(ValueError, match=r"int4 \(zero points\), but cannot quantize"):
        model.merge_adapter()


def test_an_adapted_model_copies_and_compiles():
    torch.compiler.reset()
    model, _ = one_layer("nf4")
    input, file = torch.randn(3, 128), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    compiled = torch.compile(model.base_model.model, fullgraph=True, backend="aot_eager")
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False), compiled):
        torch.testing.assert_close(other(input), model(input))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        (lambda: config(use_dora=True), "DoraLinearVariant is not supported"),
        (lambda: config(init_lora_weights="pissa"), "init_lora_weights='pissa' is not supported"),
        (lambda: config(init_lora_weights="olora"), "init_lora_weights='olora' is not supported"),
        (lambda: config(init_lora_weights="orthogonal"), "'orthogonal' is not supported"),
        (lambda: config(target_modules=["q_proj"], modules_to_save=["mlp"]), "name it in `skip`"),
        (
            lambda: config(target_modules=[], target_parameters=["up_proj.weight"]),
            "ParamWrapper would take the codes",
        ),
        (lambda: peft.IA3Config(), "ia3.layer.Linear would take the codes"),
        (lambda: peft.LoHaConfig(target_modules=["q_proj"]), "would take the codes"),
    ],
)
def test_what_needs_a_float_weight_is_refused(adapter, cause):
    model = quantized(scheme="nf4")
    expected = output(model)
    with pytest.raises(ValueError, match=cause):
        peft.get_peft_model(model, adapter())
    assert torch.equal(output(model), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_another_method_is_refused_on_top_of_lora_too(scheme):
    model = peft.inject_adapter_in_model(config(), quantized(scheme=scheme))
    other = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
    with pytest.raises(ValueError, match=r"ia3\.layer\.Linear would take the codes"):
        peft.get_peft_model(model, other, adapter_name="other")


def test_prompt_tuning_needs_no_weight():
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = quantized(scheme="nf4")
    curves = []
    for base in (dequantized(model), model):
        torch.manual_seed(1)
        curves.append(losses(peft.get_peft_model(base, prompt)))
    assert curves[1][-1] < curves[1][0]
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)


def test_float_layers_keep_all_of_peft():
    model = narrowbit.quantize(tiny_model(), "nf4", skip=["q_proj"])
    model = adapted(model, target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"])
    curve = losses(model)
    assert curve[-1] < curve[0] - 0.1
