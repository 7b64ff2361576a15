"""Plain `from_pretrained`: after `register`, and with a `NarrowbitConfig`."""

import logging

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    AUTO_QUANTIZER_MAPPING,
    AutoHfQuantizer,
)

import narrowbit
from checkpoint import foreign
from checkpoint.support import (
    UP,
    block,
    contents,
    edited_tensors,
    output,
    quantized,
    saved,
    schemes,
)
from narrowbit import NarrowbitConfig
from tiny_models import VOCABULARY, tiny_model


@pytest.fixture
def registered():
    narrowbit.register()
    yield
    narrowbit.unregister()


def test_unregister_restores_what_was_there():
    before = dict(AUTO_QUANTIZER_MAPPING), dict(AUTO_QUANTIZATION_CONFIG_MAPPING)
    narrowbit.register()
    narrowbit.register()
    assert before[0] != AUTO_QUANTIZER_MAPPING
    narrowbit.unregister()
    narrowbit.unregister()
    assert before == (AUTO_QUANTIZER_MAPPING, AUTO_QUANTIZATION_CONFIG_MAPPING)


@pytest.mark.parametrize(
    "name", ["quark int4", "compressed actorder", "fp8 undeclared blocks", "gptq", "awq", "nf4"]
)
def test_every_format_loads_when_registered(name, registered, tmp_path):
    source = tmp_path / "source"
    if name == "nf4":
        saved(quantized(scheme=name), source)
    else:
        foreign.write(foreign.VARIANTS[name], source)
    model = AutoModelForCausalLM.from_pretrained(source)
    narrowbit.unregister()
    assert schemes(model)
    assert torch.equal(output(model), output(narrowbit.load(source)))
    model.save_pretrained(tmp_path / "again")
    assert block(tmp_path / "again") == block(source)


def test_quantizing_with_another_package_is_left_to_it(registered):
    quantizer = AutoHfQuantizer.from_config({"quant_method": "fp8"}, pre_quantized=False)
    assert type(quantizer).__module__.startswith("transformers.")
    assert type(quantizer.quantization_config) is transformers.FineGrainedFP8Config


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight", f"{UP}.weight_scale"])
def test_a_missing_tensor_is_an_error_there_too(name, registered, tmp_path):
    with edited_tensors(saved(quantized(), tmp_path)) as tensors:
        del tensors[name]
    with pytest.raises(ValueError, match=f"model.safetensors: tensor {name} is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_pickled_weights_are_refused_there_too(registered, tmp_path):
    model = quantized()
    (saved(model, tmp_path) / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin .* reads only safetensors"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "scheme", "dtype"),
    [
        ("llama", "int8", torch.bfloat16),
        ("gemma", "fp8", torch.float32),
        ("gpt2", "int4", torch.float16),
        ("gpt_neox", "nf4", torch.bfloat16),
        ("mixtral", "fp8-weight", torch.float32),
        ("t5", "int8-weight", torch.float16),
    ],
)
def test_quantizing_on_load_equals_quantizing_afterwards(
    architecture, scheme, dtype, device, tmp_path
):
    original = tiny_model(architecture)
    original.save_pretrained(tmp_path / "float")
    options = {"dtype": dtype, "device_map": device}
    later = narrowbit.quantize(narrowbit.load(tmp_path / "float", **options), scheme)
    config = NarrowbitConfig(scheme)
    model = type(original).from_pretrained(
        tmp_path / "float", quantization_config=config, **options
    )
    assert schemes(model) == schemes(later)
    assert torch.equal(output(model, device), output(later, device))
    assert contents(saved(model, tmp_path / "a")) == contents(saved(later, tmp_path / "b"))


@pytest.fixture
def folder(tmp_path):
    tiny_model(num_hidden_layers=8).save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def test_skip_and_offloading(folder, tmp_path):
    later = narrowbit.quantize(narrowbit.load(folder), "int8", skip=["layers.0", "down_proj"])
    model = narrowbit.load(
        folder,
        quantization_config=NarrowbitConfig("int8", skip=["layers.0", "down_proj"]),
        device_map="auto",
        max_memory={"cpu": later.get_memory_footprint() * 3 // 4},
        offload_folder=tmp_path / "offload",
    )
    assert [model.model.layers[i].mlp.up_proj.weight.is_meta for i in (1, 7)] == [False, True]
    assert schemes(model) == schemes(later)
    assert torch.equal(output(model), output(later))


def test_layers_that_transformers_splits_stay_float_with_a_warning(tmp_path, caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(**sizes, num_hidden_layers=1, vocab_size=VOCABULARY)
    transformers.NomicBertModel(config).save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING, "narrowbit"):
        model = narrowbit.load(tmp_path, quantization_config=NarrowbitConfig("int8"))
    assert "q_proj" in caplog.text
    later = narrowbit.quantize(narrowbit.load(tmp_path), "int8", skip=["[qkv]_proj"])
    assert torch.equal(output(model), output(later))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t / 0, "holds NaN or infinity"),
        (lambda t: t * 1e9, "holds NaN or infinity in torch.float16"),
        (lambda t: t[1:], "has shape"),
        (lambda t: t.to(torch.int8), "is I8"),
    ],
)
def test_a_damaged_float_weight_is_named(folder, change, cause):
    with edited_tensors(folder) as tensors:
        tensors[f"{UP}.weight"] = change(tensors[f"{UP}.weight"])
    options = {"quantization_config": NarrowbitConfig("int8"), "dtype": torch.float16}
    with pytest.raises(ValueError, match=f"model.safetensors: tensor {UP}.weight {cause}"):
        AutoModelForCausalLM.from_pretrained(folder, **options)


def test_requests_that_cannot_be_honoured(folder, tmp_path):
    with pytest.raises(ValueError, match="needs to be one of int8"):
        NarrowbitConfig("int3")
    with pytest.raises(ValueError, match="'fp8-static', which needs calibration"):
        NarrowbitConfig("fp8-static")
    with pytest.raises(TypeError, match="needs to be a list"):
        NarrowbitConfig("fp8", skip="mlp")
    with pytest.raises(ValueError, match="needs a layer to quantize"):
        narrowbit.load(folder, quantization_config=NarrowbitConfig("fp8", skip=["layers"]))
    with pytest.raises(ValueError, match="load does not take quantization_config="):
        narrowbit.load(folder, quantization_config=transformers.FineGrainedFP8Config())
    with pytest.raises(ValueError, match="is quantized already"):
        narrowbit.load(
            saved(quantized(), tmp_path / "q"), quantization_config=NarrowbitConfig("fp8")
        )
