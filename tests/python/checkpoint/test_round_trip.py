"""What is saved comes back the same, under each way of loading it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import narrowbit
from checkpoint.support import (
    UP,
    block,
    contents,
    edited_json,
    edited_tensors,
    output,
    quantize_layers,
    quantized,
    saved,
    schemes,
)
from narrowbit._checkpoint import saving
from narrowbit._nn import SCHEMES
from tiny_models import VOCABULARY, tiny_model, token_ids


def assert_round_trip(model, tmp_path, run=output):
    before = run(model)
    loaded = narrowbit.load(saved(model, tmp_path / "first"))
    assert type(loaded) is type(model)
    assert schemes(loaded) == schemes(model)
    assert torch.equal(run(loaded), before)
    assert contents(saved(loaded, tmp_path / "second")) == contents(tmp_path / "first")
    return loaded


@pytest.mark.filterwarnings("ignore:vLLM will refuse")
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_every_scheme(architecture, scheme, tmp_path):
    assert_round_trip(quantized(architecture, scheme, dtype=torch.bfloat16), tmp_path)


@pytest.mark.parametrize(
    "architecture", ["qwen2", "gemma", "phi3", "gpt_neox", "opt", "mixtral", "mamba", "bert", "t5"]
)
@pytest.mark.parametrize("scheme", ["fp8", "nf4", "int4"])
def test_every_architecture(architecture, scheme, tmp_path):
    assert_round_trip(quantized(architecture, scheme), tmp_path)


def test_mixed_schemes_are_targeted_by_name(tmp_path):
    down = "model.layers.0.mlp.down_proj"
    exceptions = {down: "int8-weight", "model.layers.1.self_attn.o_proj": "fp8-static"}
    assert_round_trip(quantize_layers(tiny_model(), "int8", exceptions), tmp_path)
    written = block(tmp_path / "first")
    targets = [group["targets"] for group in written["config_groups"].values()]
    assert [len(names) for names in targets] == [12, 1, 1]
    assert targets[1] == [down]
    assert written["format"] == "mixed-precision"


def test_split_fused_projection_warns_about_vllm(tmp_path):
    model = quantize_layers(tiny_model(), "int8", {UP: "int8-weight"})
    with pytest.warns(UserWarning, match=r"vLLM.*model\.layers\.1\.mlp \(gate_proj, up_proj\)"):
        assert_round_trip(model, tmp_path)


def test_stacked_experts_are_declared_float(tmp_path):
    ignored = block(saved(quantized("mixtral"), tmp_path))["ignore"]
    assert r"re:model\.layers\.0\.block_sparse_moe\.experts(\..*)?$" in ignored


def tiny_vit(scheme="fp8-static"):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=16, patch_size=8)
    return quantize_layers(transformers.ViTForImageClassification(config).eval(), scheme)


def test_layers_that_transformers_renames(tmp_path):
    pixels = torch.randn(2, 3, 16, 16)
    assert_round_trip(tiny_vit(), tmp_path, lambda model: model(pixels).logits)
    stored = load_file(tmp_path / "first" / "model.safetensors")
    assert "vit.encoder.layer.0.attention.attention.query.weight_scale" in stored
    halved = narrowbit.load(tmp_path / "first", dtype=torch.bfloat16)
    for name, tensor in halved.named_parameters():
        if tensor.dtype != torch.float8_e4m3fn:
            assert tensor.dtype == (torch.float32 if name.endswith("_scale") else torch.bfloat16)


@pytest.mark.parametrize(("scheme", "name"), [("nf4", "weight.absmax"), ("int4", "weight_packed")])
def test_four_bit_layers_that_transformers_renames(scheme, name, tmp_path):
    pixels = torch.randn(2, 3, 16, 16)
    assert_round_trip(tiny_vit(scheme), tmp_path, lambda model: model(pixels).logits)
    stored = load_file(tmp_path / "first" / "model.safetensors")
    assert f"vit.encoder.layer.0.attention.attention.query.{name}" in stored


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_composite_model(scheme, tmp_path):
    config = transformers.LlavaConfig(
        text_config=tiny_model().config,
        vision_config=transformers.CLIPVisionConfig(
            hidden_size=32, intermediate_size=48, num_attention_heads=2, num_hidden_layers=1
        ),
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    loaded = assert_round_trip(quantize_layers(model.eval(), scheme), tmp_path)
    language_model = loaded.model.language_model
    language_model.save_pretrained(tmp_path / "part")
    assert torch.equal(output(narrowbit.load(tmp_path / "part")), output(language_model))
    assert contents(saved(loaded, tmp_path / "third"))["config.json"].count(b"quant_method") == 1


@pytest.mark.parametrize("scheme", ["int8-static", "nf4", "int4"])
def test_layers_that_transformers_would_fuse(scheme, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(**sizes, num_hidden_layers=1, vocab_size=VOCABULARY)
    model = transformers.NomicBertModel(config).eval()
    assert_round_trip(quantize_layers(model, scheme), tmp_path)


@pytest.mark.parametrize("duplicate_head", [False, True])
def test_tied_embeddings_stay_one_tensor(duplicate_head, tmp_path):
    model = quantized(tie_word_embeddings=True)
    with edited_tensors(saved(model, tmp_path)) as tensors:
        assert "lm_head.weight" not in tensors
        if duplicate_head:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    loaded = narrowbit.load(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(output(loaded), output(model))


@pytest.mark.parametrize("scheme", ["int8-static", "nf4"])
def test_shards(scheme, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_SIZE", "40KB")
    assert_round_trip(quantized(scheme=scheme), tmp_path)
    assert len(list((tmp_path / "first").glob("*.safetensors"))) > 3


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16"])
@pytest.mark.parametrize("scheme", ["fp8-static", "nf4", "int4"])
def test_dtype_option_leaves_codes_and_scales_alone(architecture, dtype, scheme, tmp_path):
    model = quantized(architecture, scheme)
    loaded = narrowbit.load(saved(model, tmp_path), dtype=dtype)
    assert str(loaded.dtype).endswith(str(dtype))
    for path in schemes(model):
        for name, tensor in loaded.get_submodule(path).named_parameters():
            original = model.get_parameter(f"{path}.{name}")
            assert torch.equal(tensor.view(torch.uint8), original.view(torch.uint8))
            assert not tensor.requires_grad
    assert output(loaded).isfinite().all()


@pytest.mark.parametrize("scheme", ["int8", "nf4", "int4"])
def test_device_map(scheme, device, tmp_path):
    model = quantized(scheme=scheme).to(device)
    loaded = narrowbit.load(saved(model, tmp_path), device_map=device)
    assert torch.equal(output(loaded, device), output(model, device))


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("scheme", ["int8", "int8-weight", "fp8-static", "nf4", "int4"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_offloading(architecture, scheme, device, tmp_path):
    model = quantized(architecture, scheme).to(device)
    layers = "model.layers" if architecture == "llama" else "transformer.h"
    base = model.base_model_prefix
    places = {f"{base}.{name}": device for name, _ in model.base_model.named_children()}
    del places[layers]
    places |= {"lm_head": device, f"{layers}.0": "cpu", f"{layers}.1": "disk"}
    folder = saved(model, tmp_path / "first")
    loaded = narrowbit.load(folder, device_map=places, offload_folder=tmp_path / "offload")
    assert all(tensor.is_meta for tensor in loaded.get_submodule(f"{layers}.1").parameters())
    assert torch.equal(output(loaded, device), output(model, device))
    assert contents(saved(loaded, tmp_path / "second")) == contents(folder)


def test_automatic_device_map_counts_the_quantized_size(tmp_path):
    model = quantized(num_hidden_layers=8)
    folder = saved(model, tmp_path / "model")
    budget = {"cpu": 2 * model.get_memory_footprint()}  # less than the float model needs
    loaded = narrowbit.load(folder, device_map="auto", max_memory=budget)
    assert not any(tensor.is_meta for tensor in loaded.parameters())


@pytest.mark.parametrize(("scheme", "dtypes"), [("int8", {torch.int8}), ("nf4", set())])
def test_no_float_weight_is_ever_built(scheme, dtypes, tmp_path):
    folder = saved(quantized(scheme=scheme), tmp_path)
    seen = set()

    def watch(module, name, tensor):
        if tensor is not None and tensor.shape == (160, 64) and not tensor.is_meta:
            seen.add(tensor.dtype)

    with torch.nn.modules.module.register_module_parameter_registration_hook(watch):
        narrowbit.load(folder)
    assert seen == dtypes


def test_config_options_and_subfolder(tmp_path):
    saved(quantized(), tmp_path / "inner")
    loaded = narrowbit.load(
        tmp_path, subfolder="inner", attn_implementation="eager", rms_norm_eps=0.5
    )
    assert loaded.config._attn_implementation == "eager"
    assert loaded.model.norm.variance_epsilon == 0.5


def test_generation_config_and_generate(tmp_path):
    model = quantized()
    model.generation_config.max_new_tokens = 3
    loaded = narrowbit.load(saved(model, tmp_path))
    assert torch.equal(loaded.generate(token_ids(1)), model.generate(token_ids(1)))
    assert loaded.generation_config.max_new_tokens == 3


@pytest.mark.parametrize("architecture", ["llama", "bert", "t5"])
def test_config_that_names_no_class(architecture, tmp_path):
    model = quantized(architecture)
    with edited_json(saved(model, tmp_path) / "config.json") as config:
        del config["architectures"]
    assert type(narrowbit.load(tmp_path)) is type(model)


def test_float_checkpoint_loads_as_a_float_model(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    loaded = narrowbit.load(tmp_path)
    assert not schemes(loaded)
    assert not hasattr(loaded.config, "quantization_config")
    assert torch.equal(output(loaded), output(model))


@pytest.mark.hub
def test_hub_id():
    model = narrowbit.load("sentence-transformers/all-MiniLM-L6-v2")
    assert type(model) is transformers.BertModel


def test_sampling_settings_without_do_sample_are_kept(tmp_path):
    model = quantized()
    model.generation_config.temperature = 0.6
    loaded = narrowbit.load(saved(model, tmp_path))
    assert loaded.generation_config.temperature == model.generation_config.temperature == 0.6
