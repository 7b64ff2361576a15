"""Errors name the tensor as the file has it, though the layer takes it in another form."""

import re

import pytest
import torch

import narrowbit
from checkpoint import foreign
from checkpoint.foreign import UP, VARIANTS
from checkpoint.support import edited_json, edited_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*does not apply")
NAN = float("nan")


def filled(value, dtype=None):
    return lambda tensor: torch.full(tensor.shape, value, dtype=dtype or tensor.dtype)


def added(tensor):
    return torch.ones(1)


@pytest.mark.parametrize(
    ("variant", "name", "change", "cause"),
    [
        ("quark w8a8", "weight_scale", None, "is missing"),
        ("quark w8a8", "input_scale", None, "is missing"),
        (
            "quark w8a8",
            "weight_scale",
            lambda t: t.repeat(3),
            "has shape [3], but config.json needs []",
        ),
        ("quark w8a8", "weight_scale", filled(NAN), "holds nan"),
        ("quark w8a8", "input_scale", filled(0), "holds 0"),
        ("quark w8a8", "weight_zero_point", filled(3), "contradicts config.json, which says symm"),
        ("quark w8a8", "input_zero_point", filled(3), "contradicts config.json"),
        ("quark w8a8", "weight", lambda t: t.float(), "is F32, but config.json needs I8"),
        ("quark w8a8", "output_scale", added, "is stray"),
        ("quark w8a8", "input_rotation", added, "is stray"),
        ("quark w8a8", "weight_quantizer.scale", added, "is stray"),
        ("quark int8 channels", "input_scale", added, "is stray"),
        ("quark uint8", "weight_zero_point", None, "is missing"),
        ("quark uint8", "input_zero_point", filled(300, torch.int32), "holds 300, which does not"),
        ("quark uint8", "weight_row_sums", added, "is stray"),
        ("quark int4", "weight", lambda t: t.T.contiguous(), "has shape [24, 128], but config"),
        ("quark int4", "weight_scale", filled(float("inf")), "holds NaN or infinity"),
        ("quark int4", "weight_packed", added, "is stray"),
        ("quark w4a8", "weight_scale_2", filled(NAN), "holds NaN"),
        ("quark mixed types", "input_scale", filled(NAN), "holds NaN"),
        ("quark mxfp4", "weight_scale", filled(255), "holds 255, which stands for NaN"),
        ("quark nvfp4", "weight_scale", filled(NAN), "holds nan"),
        ("quark nvfp4", "weight_scale_2", None, "is missing"),
        ("compressed nvfp4", "weight_global_scale", filled(0), "holds inf"),
        ("compressed w8a16", "weight_shape", lambda t: t.flip(0), "contradicts config.json"),
        ("compressed int4 in bytes", "weight", filled(8), "holds 8, which does not fit 4 bits"),
        ("compressed actorder", "weight_g_idx", None, "is missing"),
        ("fp8 blocks", "weight_scale_inv", lambda t: t[:1], "has shape [1, 1], but config.json"),
        ("fp8 blocks", "weight_scale_inv", filled(-1), "holds -1"),
        ("fp8 blocks", "weight", lambda t: t.bfloat16(), "is BF16, but config.json needs F8_E4M3"),
        ("fp8 dynamic", "weight_scale", None, "is missing"),
        ("fp8 exponents", "weight_scale_inv", filled(255, torch.uint8), "holds nan"),
        ("gptq", "scales", None, "is missing"),
        ("gptq", "qweight", None, "is missing"),
        ("gptq", "qzeros", filled(0), "contradicts config.json, which says symmetric"),
        ("gptq", "g_idx", filled(0), "does not give each group 64 columns"),
        ("gptq", "bias", filled(1), "contradicts config.json, which gives the layer no bias"),
        ("gptq desc_act", "g_idx", lambda t: t - 1, "does not give each group 64 columns"),
        ("gptq desc_act", "g_idx", None, "is missing"),
        ("awq", "qzeros", lambda t: t[:1], "has shape [1, 24], but config.json needs [2, 24]"),
        ("awq", "scales", filled(NAN), "holds NaN"),
        ("awq", "weight", added, "is stray"),
    ],
)
def test_damaged_tensor(variant, name, change, cause, tmp_path):
    foreign.write(VARIANTS[variant], tmp_path)
    with edited_tensors(tmp_path) as tensors:
        original = tensors.pop(f"{UP}.{name}", None)
        if change:
            tensors[f"{UP}.{name}"] = change(original)
    with pytest.raises(ValueError, match=re.escape(f"safetensors: tensor {UP}.{name} {cause}")):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize("name", ["mlp.act_fn.scales", "self_attn.k_scale"])
def test_a_scale_that_no_layer_takes(name, tmp_path):
    foreign.write(VARIANTS["awq"], tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"model.layers.0.{name}"] = torch.ones(1)
    with pytest.raises(ValueError, match=f"{name} is stray"):
        narrowbit.load(tmp_path)


def test_codes_without_their_config(tmp_path):
    foreign.write(VARIANTS["gptq"], tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(ValueError, match=r"qweight is I32, but config\.json has no quantization_"):
        narrowbit.load(tmp_path)


def test_groups_that_are_too_small_for_the_kernels(tmp_path):
    foreign.write(foreign.gptq("", 16, True), tmp_path)
    with pytest.raises(ValueError, match="groups of 16, and int4 needs a multiple of 32"):
        narrowbit.load(tmp_path)
