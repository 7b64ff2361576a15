"""Others' checkpoints decode exactly, run as their configs say, and are saved unchanged."""

import contextlib
import copy
import json
import pickle
from dataclasses import replace

import pytest
import torch

import narrowbit
from checkpoint import foreign
from checkpoint.foreign import SIZES, UP, VARIANTS, Variant, quark_block, quark_tensors, spec
from checkpoint.support import (
    assert_same_tensors,
    block,
    edited_json,
    edited_tensors,
    output,
    saved,
    schemes,
)
from narrowbit._checkpoint.contents import survey
from narrowbit._checkpoint.files import StoredTensor
from tiny_models import relative_error, tiny_model

pytestmark = pytest.mark.filterwarnings("error:.*does not apply", "ignore:vLLM will refuse")


def load(variant, folder, **options):
    warns = pytest.warns(UserWarning, match=f"config.json: .*not apply .*{variant.unapplied}")
    with warns if variant.unapplied else contextlib.nullcontext():
        return narrowbit.load(folder, **options)


def assert_stands_for(model, reference, device="cpu"):
    assert schemes(model)
    for path in schemes(model):
        decoded = model.get_submodule(path).dequantize().cpu()
        assert torch.equal(decoded, reference.get_submodule(path).weight), path
    # A last-bit difference can move an input to the next code.
    rounds = any(scheme.activations != "float" for scheme in schemes(model).values())
    exact, rounded = (1e-5, 0.002) if device == "cpu" else (0.005, 0.06)  # some GPUs lack fp8
    limit = rounded if rounds else exact
    assert relative_error(output(model, device).cpu(), output(reference)) < limit


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name, device, tmp_path):
    variant, source = VARIANTS[name], tmp_path / "source"
    reference = foreign.write(variant, source)
    model = load(variant, source, device_map=device)
    assert model.get_submodule(UP).scheme.name == variant.scheme
    assert_stands_for(model, reference, device)
    model.save_pretrained(tmp_path / "again")
    assert block(tmp_path / "again") == variant.block
    assert_same_tensors(tmp_path / "again", source)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("quark uint8", "compressed-tensors"),
        ("quark w4a8", "compressed-tensors"),
        ("quark fp8 dynamic", "compressed-tensors"),
        ("gptq desc_act", "compressed-tensors"),
        ("compressed asymmetric inputs", "quark"),
        ("compressed asymmetric groups", "quark"),
        ("awq", "quark"),
    ],
)
def test_conversion_to_another_format(name, format, tmp_path):
    foreign.write(VARIANTS[name], tmp_path / "source")
    model = load(VARIANTS[name], tmp_path / "source")
    narrowbit.save(model, tmp_path / "converted", format=format)
    assert block(tmp_path / "converted")["quant_method"] == format
    assert torch.equal(output(narrowbit.load(tmp_path / "converted")), output(model))


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("name", ["quark uint8", "compressed asymmetric inputs", "gptq desc_act"])
def test_repacked_layers_on_disk(name, device, tmp_path):
    source = tmp_path / "source"
    foreign.write(VARIANTS[name], source)
    others = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")
    places = dict.fromkeys(others, device) | {"model.layers": "disk"}
    model = narrowbit.load(source, device_map=places, offload_folder=tmp_path / "offload")
    assert model.get_submodule(UP).weight.is_meta
    assert torch.equal(output(model, device), output(narrowbit.load(source).to(device), device))
    assert_same_tensors(saved(model, tmp_path / "again"), source)


@pytest.mark.parametrize("name", ["quark w4a8", "quark uint4 channels", "gptq rows"])
def test_scales_that_the_source_format_cannot_hold_any_more_are_not_lost(name, tmp_path):
    foreign.write(VARIANTS[name], tmp_path / "source")
    model = load(VARIANTS[name], tmp_path / "source")
    model.model.layers[0].mlp.down_proj.weight_scale[3, 1] *= 2  # one of its row's three groups
    model.save_pretrained(tmp_path / "changed")
    assert block(tmp_path / "changed")["quant_method"] in ("quark", "compressed-tensors")
    assert torch.equal(output(narrowbit.load(tmp_path / "changed")), output(model))


def test_mxfp4_is_saved_only_as_it_was_loaded(tmp_path):
    foreign.write(VARIANTS["compressed mxfp4"], tmp_path / "source")
    with pytest.raises(ValueError, match="mxfp4 layers, so it can be saved only as it was loaded"):
        narrowbit.save(narrowbit.load(tmp_path / "source"), tmp_path / "other", format="quark")


@pytest.mark.parametrize("name", ["gptq desc_act", "compressed nvfp4"])
def test_a_loaded_model_outlives_its_files_and_can_be_copied(name, tmp_path):
    foreign.write(VARIANTS[name], tmp_path / "source")
    model = load(VARIANTS[name], tmp_path / "source")
    (tmp_path / "source").rename(tmp_path / "moved")
    for index, other in enumerate([copy.deepcopy(model), pickle.loads(pickle.dumps(model))]):
        assert_same_tensors(saved(other, tmp_path / str(index)), tmp_path / "moved")


def test_older_quark_spellings(tmp_path):
    weight = spec("int8")
    old = {"dtype": "int8", "qscheme": "per_tensor", "dynamic": False, "axis": None}
    old |= {"symmetric": True, "a_later_key": 1}

    def encode(float_weight):
        tensors, decoded = quark_tensors(float_weight, weight, weight)
        return {
            "weight": tensors["weight"],
            "weight_quantizer.scale": tensors["weight_scale"][None],
            "input_quantizer.scale": tensors["input_scale"],
            "input_quantizer.zero_point": tensors["input_zero_point"].int(),
        }, decoded

    keys = {"layer_quant_config": None, "layer_type_quant_config": None, "exclude": ["re:.*head"]}
    config = quark_block(old, old, algo_config={"name": "smooth"}, **keys)
    del config["export"]
    reference = foreign.write(Variant(config, encode, "", foreign.static_int8), tmp_path / "old")
    model = narrowbit.load(tmp_path / "old")
    assert_stands_for(model, reference)
    assert_same_tensors(saved(model, tmp_path / "again"), tmp_path / "old")


@pytest.mark.parametrize("has_export", [False, True])
def test_quark_group_scales_that_are_not_transposed(has_export, tmp_path):
    """Only the age of the file tells, where a layer has as many groups as outputs."""
    variant = foreign.quark("", spec("int4", "per_group", group_size=32))
    sizes = {"hidden_size": 32, "intermediate_size": 64 if has_export else 1024}
    reference = foreign.write(variant, tmp_path, tiny_model(**sizes))
    with edited_tensors(tmp_path) as tensors:
        tensors |= {k: t.T.contiguous() for k, t in tensors.items() if k.endswith("_scale")}
    if not has_export:
        with edited_json(tmp_path / "config.json") as config:
            del config["quantization_config"]["export"]
    assert_stands_for(narrowbit.load(tmp_path), reference)


def test_quark_globs_keep_their_meaning_though_saving_sorts_them(tmp_path):
    model = narrowbit.quantize(tiny_model(**SIZES), "fp8-weight", skip=["self_attn", "up_proj"])
    narrowbit.quantize(model, "int8-weight", skip=["self_attn"])
    narrowbit.save(model, tmp_path / "source", format="quark")
    with edited_json(tmp_path / "source" / "config.json") as config:
        own = config["quantization_config"]
        int8, fp8 = own["layer_quant_config"][UP], own["global_quant_config"]
        own["layer_quant_config"] = {"*up_proj": int8, "*mlp*": fp8}
        own |= {"global_quant_config": int8, "exclude": ["*_head", "*.self_attn.*"]}
    loaded = narrowbit.load(tmp_path / "source")
    assert schemes(loaded) == schemes(model)
    assert schemes(narrowbit.load(saved(loaded, tmp_path / "again"))) == schemes(model)


def test_quark_type_entry_wins_over_the_global_one(tmp_path):
    variant = VARIANTS["quark int8 channels"]
    by_type = {"layer_type_quant_config": {"Linear": variant.block["global_quant_config"]}}
    reference = foreign.write(replace(variant, block=quark_block(None, **by_type)), tmp_path)
    assert_stands_for(narrowbit.load(tmp_path), reference)


@pytest.mark.parametrize(
    ("keys", "name", "warning"),
    [
        ({"kv_cache_quant_config": {"*k_proj": {}}}, "k_proj.output_scale", "KV cache"),
        ({"softmax_quant_spec": spec("fp8_e4m3")}, "prob_output_scale", "probabilities"),
        (
            {
                "global_quant_config": {
                    "weight": spec("int8", "per_channel"),
                    "output_tensors": spec("int8"),
                }
            },
            "o_proj.output_scale",
            "outputs",
        ),
    ],
)
def test_quark_quantizers_that_we_skip_are_named_and_kept(keys, name, warning, tmp_path):
    variant = VARIANTS["quark int8 channels"]
    extra = {f"model.layers.0.self_attn.{name}": torch.tensor(0.25)}
    variant = replace(variant, block=variant.block | keys, extra=extra, unapplied=warning)
    reference = foreign.write(variant, tmp_path / "source")
    model = load(variant, tmp_path / "source")
    assert_stands_for(model, reference)
    assert_same_tensors(saved(model, tmp_path / "again"), tmp_path / "source")


def test_each_part_of_a_fused_weight_takes_its_own_scale(tmp_path):
    def encode(weight):
        rows = {256: [128, 64, 64], 384: [192, 192]}.get(len(weight), [len(weight)])
        scales = torch.tensor([0.01, 0.1, 1][: len(rows)])
        spread = scales.repeat_interleave(torch.tensor(rows))[:, None]
        codes = (weight / spread).to(foreign.FP8)
        return {"weight": codes, "weight_scale": scales}, codes.float() * spread

    variant = Variant({"quant_method": "fp8", "activation_scheme": None}, encode, "")
    reference = foreign.write(variant, tmp_path / "source", tiny_model("phi3", **SIZES))
    model = narrowbit.load(tmp_path / "source")
    assert_stands_for(model, reference)
    assert_same_tensors(saved(model, tmp_path / "again"), tmp_path / "source")


def test_a_survey_needs_only_the_headers(tmp_path, monkeypatch):
    foreign.write(VARIANTS["quark uint4 in order"], tmp_path)
    with torch.device("meta"):
        empty = tiny_model(**SIZES, attention_bias=True)
    monkeypatch.delattr(StoredTensor, "read")
    config = json.loads((tmp_path / "config.json").read_text())
    contents = survey(empty, config["quantization_config"], [tmp_path / "model.safetensors"])
    names = [coding.scheme.name for coding in contents.codings.values()]
    assert names == ["int4 (groups of 64, zero points)"] * 7
