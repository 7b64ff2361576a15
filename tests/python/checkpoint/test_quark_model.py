"""A Quark W8A8 model behaves as transformers' users expect of one."""

import gc
import json
import weakref

import pytest
import torch
import transformers

import narrowbit
from checkpoint import foreign
from checkpoint.support import assert_same_tensors, block, output, schemes
from narrowbit._checkpoint.formats import read_block
from narrowbit._checkpoint.placeholders import linear_layers, replace_layers
from tiny_models import LLAMA_3_1_8B, relative_error, tiny_model, token_ids

W8A8 = foreign.VARIANTS["quark w8a8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quark")
    foreign.write(W8A8, folder, tiny_model(num_hidden_layers=6, dtype=torch.bfloat16))
    return folder


@pytest.fixture(params=["load", "from_pretrained"])
def load(request, folder):
    if request.param == "load":
        yield lambda **options: narrowbit.load(folder, dtype=torch.float16, **options)
        return
    narrowbit.register()
    auto_class = transformers.AutoModelForCausalLM
    yield lambda **options: auto_class.from_pretrained(folder, dtype=torch.float16, **options)
    narrowbit.unregister()


def test_its_block_builds_a_config(folder):
    stored = transformers.AutoConfig.from_pretrained(folder).quantization_config
    config = narrowbit.QuarkConfig(**stored)
    assert (config.quant_method, config.exclude) == ("quark", ["lm_head"])
    assert json.loads(config.to_json_string()) == stored
    with pytest.raises(ValueError, match=r"QuarkConfig: .*'svdquant' is not supported"):
        narrowbit.QuarkConfig(**stored, algo_config=[{"name": "svdquant"}])


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_loading_takes_that_config(load):
    assert schemes(load(quantization_config=narrowbit.QuarkConfig(**W8A8.block)))


def test_it_loads_in_fp16_on_the_cpu_with_quantized_projections(load):
    model = load()
    assert {tensor.device.type for tensor in model.parameters()} == {"cpu"}
    assert model.dtype == output(model).dtype == torch.float16
    projections = [layer for path, layer in model.named_modules() if path.endswith("_proj")]
    assert {type(layer) for layer in projections} == {narrowbit.QuantizedLinear}
    assert {layer.weight.dtype for layer in projections} == {torch.int8}
    assert type(model.lm_head) is torch.nn.Linear


def test_it_then_moves_to_a_gpu(load, cuda):
    model = load()
    expected = output(model)
    assert {tensor.device for tensor in model.to(0).parameters()} == {torch.device(cuda, 0)}
    assert relative_error(output(model, cuda).cpu(), expected) < 0.1


def test_automatic_device_map(load):
    model = load(device_map="auto")
    assert relative_error(output(model, model.device).cpu(), output(load())) < 0.1


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_max_memory_spreads_it_and_needs_no_offload_folder(load, device, folder, tmp_path):
    budget = {"cpu": "170KB"} if device == "cpu" else {0: "170KB", "cpu": "100KB"}
    model = load(device_map="auto", max_memory=budget)
    assert set(model.hf_device_map.values()) == {*budget, "disk"}
    assert torch.equal(output(model, device), output(load().to(device), device))
    model.save_pretrained(tmp_path)
    assert torch.equal(output(narrowbit.load(tmp_path)), output(load()))


def test_casts_raise_and_change_nothing(load):
    model = load()
    before = {name: (t.dtype, t.data_ptr()) for name, t in model.state_dict().items()}
    for cast in (
        lambda: model.to(torch.float16),
        lambda: model.to(dtype=torch.bfloat16),
        lambda: model.to("cpu", torch.float32),
        lambda: model.to(torch.zeros(1)),
        lambda: model.type(torch.float32),
        lambda: model.model.to(torch.bfloat16),
        lambda: torch.nn.Sequential(model).float(),
        model.half,
        model.float,
        model.bfloat16,
        model.double,
    ):
        with pytest.raises(ValueError, match="dtype"):
            cast()
    assert model.to("cpu") is model
    assert before == {name: (t.dtype, t.data_ptr()) for name, t in model.state_dict().items()}
    assert tiny_model().bfloat16().dtype == torch.bfloat16


def test_the_config_has_the_load_dtype(load, tmp_path):
    model = load()
    assert model.config._pre_quantization_dtype == torch.float16
    model.save_pretrained(tmp_path)
    assert model.config._pre_quantization_dtype == torch.float16
    assert "_pre_quantization_dtype" not in repr(model.config)
    assert not hasattr(tiny_model().config, "_pre_quantization_dtype")


def test_its_memory_is_freed_with_the_last_reference(load):
    model = load()
    gc.collect()
    codes = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    assert codes() is None


def test_footprint_at_the_size_of_llama_8b(folder):
    with torch.device("meta"):
        config = transformers.LlamaConfig(**LLAMA_3_1_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    before = model.get_memory_footprint()
    replace_layers(model, list(linear_layers(model, {})), read_block(W8A8.block, ""), folder)
    assert before / model.get_memory_footprint() > 1.76


def test_greedy_generation_follows_the_logits(load, device):
    model, ids = load().to(device), token_ids(1, 6, device=device)
    generated = model.generate(ids, do_sample=False, min_new_tokens=5, max_new_tokens=5)
    with torch.no_grad():
        logits = model(generated).logits[0, 5:-1]
    chosen = logits.gather(1, generated[0, 6:, None])[:, 0]
    assert len(chosen) == 5
    assert (logits.amax(1) - chosen).max() < 0.03  # the cache's rounding may break a near tie


def test_save_pretrained_writes_the_same_checkpoint(folder, tmp_path):
    narrowbit.load(folder).save_pretrained(tmp_path)
    assert block(tmp_path) == W8A8.block
    assert_same_tensors(tmp_path, folder)
