"""Each fault of a 4-bit checkpoint is an error that names the file and the tensor."""

import json
import re

import pytest
import torch
from transformers.quantizers.quantizers_utils import should_convert_module

import narrowbit
from checkpoint.support import UP, edited_json, edited_tensors, output, quantized, saved
from narrowbit._checkpoint import bitsandbytes
from narrowbit._checkpoint.description import Layer, Layout
from narrowbit._nn import SCHEMES

STATE = "weight.quant_state.bitsandbytes__nf4"
NAN = float("nan")


def filled(value):
    return lambda tensor: torch.full_like(tensor, value)


def as_text(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def state_with(**changes):
    def change(tensor):
        state = json.loads(bytes(tensor.tolist())) | changes
        return as_text(json.dumps({k: v for k, v in state.items() if v is not None}).encode())

    return change


NF4_FAULTS = [
    ("weight", None, "weight is missing"),
    ("weight.absmax", None, f"needs a tensor {UP}.weight.absmax, which is missing"),
    ("weight.quant_map", None, "weight.quant_map, which is missing"),
    ("weight.nested_absmax", None, "weight.nested_absmax, which is missing"),
    (STATE, None, "weight.quant_state.bitsandbytes__*, which is missing"),
    ("weight", lambda t: t[1:], "weight has shape [5119, 1], but config.json needs [5120, 1]"),
    ("weight", lambda t: torch.zeros(160, 64), "weight is F32, but config.json needs U8"),
    ("weight.absmax", lambda t: t[1:], "weight.absmax has shape [159]"),
    ("weight.absmax", lambda t: t.float(), "weight.absmax is F32, but config.json needs U8"),
    ("weight.quant_map", lambda t: t.flip(0), "quant_map has 1 at index 0, but needs -1"),
    ("weight.quant_map", filled(NAN), "quant_map has nan at index 0"),
    ("weight.nested_absmax", filled(NAN), "weight.nested_absmax holds nan"),
    ("weight.nested_absmax", filled(-1), "weight.nested_absmax holds -1"),
    ("weight.nested_quant_map", filled(NAN), "nested_quant_map holds NaN"),
    ("weight.nested_quant_map", lambda t: t[:16], "nested_quant_map has shape [16]"),
    (STATE, lambda t: t[:-1], f"{STATE} is not valid JSON"),
    (STATE, lambda t: as_text(b"\xff"), f"{STATE} is not valid JSON"),
    (STATE, lambda t: as_text(b"[]"), f"{STATE} must hold a JSON object"),
    (STATE, lambda t: t.float(), "needs to be a short JSON text"),
    (STATE, state_with(shape=[64, 160]), "has shape [64, 160], but needs [160, 64]"),
    (STATE, state_with(quant_type="fp4"), "has quant_type 'fp4', but needs 'nf4'"),
    (STATE, state_with(blocksize=48), "has blocksize 48, but needs 32 or 64"),
    (STATE, state_with(blocksize=128), "absmax has shape [160], but config.json needs [80]"),
    (STATE, state_with(nested_blocksize=64), "has nested_blocksize 64, but needs 256"),
    (STATE, state_with(nested_offset=NAN), "has nested_offset nan"),
    (STATE, state_with(nested_offset=1e39), "has nested_offset 1e+39"),
    (STATE, state_with(nested_offset="0"), "has nested_offset '0'"),
    (STATE, state_with(nested_offset=None), "has nested_blocksize, but takes only"),
    (STATE, state_with(rotation=1), "has rotation, but takes only"),
]
INT4_FAULTS = [
    ("weight_packed", None, "weight_packed is missing"),
    ("weight_scale", None, "weight_scale is missing"),
    ("weight_shape", None, "weight_shape is missing"),
    ("weight_packed", lambda t: t.view(torch.uint8), "is U8, but config.json needs I32"),
    ("weight_packed", lambda t: t.T.contiguous(), "weight_packed has shape [8, 160]"),
    ("weight_scale", lambda t: t.repeat(1, 2), "weight_scale has shape [160, 2]"),
    ("weight_scale", filled(NAN), "weight_scale holds NaN"),
    ("weight_shape", lambda t: t.flip(0), "weight_shape has 64 at index 0, but needs 160"),
]


def assert_refused(folder, cause):
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor {UP}.*{re.escape(cause)}"):
        narrowbit.load(folder)


@pytest.mark.parametrize(
    ("scheme", "name", "change", "cause"),
    [*(("nf4", *fault) for fault in NF4_FAULTS), *(("int4", *fault) for fault in INT4_FAULTS)],
)
def test_damaged_tensor(scheme, name, change, cause, tmp_path):
    with edited_tensors(saved(quantized(scheme=scheme), tmp_path)) as tensors:
        original = tensors.pop(f"{UP}.{name}")
        if change:
            tensors[f"{UP}.{name}"] = change(original)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("scheme", "name", "cause"),
    [
        ("nf4", "weight.quant_state.bitsandbytes__zz4", "is stray"),
        ("nf4", "weight_scale", "is stray"),
        ("nf4", "weight_nested_offset", "is stray"),
        ("int4", "weight", "is stray"),
        ("int4", "weight_zero_point", "is stray"),
        ("int4", "weight_g_idx", "does not give each group 64 columns"),
    ],
)
def test_extra_tensor(scheme, name, cause, tmp_path):
    with edited_tensors(saved(quantized(scheme=scheme), tmp_path)) as tensors:
        tensors[f"{UP}.{name}"] = torch.ones(64, dtype=torch.int32)
    assert_refused(tmp_path, f"{name} {cause}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"symmetric": False}, r"weight_zero_point is missing; .* int4 \(groups of 64, zero"),
        ({"group_size": 32}, r"weight_scale has shape \[64, 1\], but config.json needs \[64, 2\]"),
    ],
)
def test_config_that_contradicts_the_int4_tensors(change, cause, tmp_path):
    with edited_json(saved(quantized(scheme="int4"), tmp_path) / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"].update(change)
    with pytest.raises(ValueError, match=cause):
        narrowbit.load(tmp_path)


def test_codes_that_pass_for_floats_are_refused_without_their_config(tmp_path):
    with edited_tensors(saved(quantized(scheme="nf4"), tmp_path)) as tensors:
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[name] = tensors[name].view(-1, 2).view(torch.bfloat16)
    with edited_json(tmp_path / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(ValueError, match="has no quantization_config"):
        narrowbit.load(tmp_path)


def test_negative_int4_scales_and_an_int32_shape_are_read(tmp_path):
    model = quantized(scheme="int4")
    with edited_tensors(saved(model, tmp_path)) as tensors:
        tensors[f"{UP}.weight_scale"].neg_()
        tensors[f"{UP}.weight_shape"] = tensors[f"{UP}.weight_shape"].int()
    model.get_submodule(UP).weight_scale.neg_()
    assert torch.equal(output(narrowbit.load(tmp_path)), output(model))


def test_the_skip_list_takes_in_no_quantized_layer():
    coded = ["mlp.gate_proj", "layers.10.fc", "tower.head"]
    floats = ["mlp.gate", "layers.1", "head", "lm_head"]
    layout = Layout(torch.float32, {Layer((name,)): SCHEMES["nf4"] for name in coded})
    layout.float_layers = [Layer((name,)) for name in floats]
    skipped = bitsandbytes.write(layout)["llm_int8_skip_modules"]
    assert [name for name in coded + floats if should_convert_module(name, skipped)] == coded
    assert "lm_head" in skipped
