"""Experts in the files: one set of 2-D tensors for each, under the architecture's own names."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import narrowbit
from checkpoint.support import (
    assert_same_tensors,
    block,
    edited_json,
    edited_tensors,
    output,
    saved,
)
from narrowbit._cli import main
from op_reference import FP8, assert_same_bits, decode
from tiny_models import relative_error, tiny_model

EXPERTS = "model.layers.1.mlp.experts"
STORED = {
    "mixtral": ("model.layers.1.block_sparse_moe", ("w1", "w3", "w2")),
    "qwen3_moe": ("model.layers.1.mlp", ("gate_proj", "up_proj", "down_proj")),
}
UP = "model.layers.1.block_sparse_moe.experts.2.w3"
pytestmark = pytest.mark.filterwarnings("ignore:transformers alone misreads")
each_architecture = pytest.mark.parametrize("architecture", STORED)


def quantized(architecture="mixtral", scheme="int8", **options):
    return narrowbit.quantize(tiny_model(architecture), scheme, **options)


def assert_same_state(model, other):
    first, second = model.state_dict(), other.state_dict()
    assert first.keys() == second.keys()
    assert_same_bits(tuple(first.values()), tuple(second[key] for key in first))


@each_architecture
@pytest.mark.parametrize(
    ("scheme", "format"),
    [("int8", None), ("fp8", None), ("nf4", None), ("fp8-block", None), ("int8", "quark")],
)
@pytest.mark.filterwarnings("ignore:vLLM will refuse")
def test_round_trip(device, architecture, scheme, format, tmp_path):
    model = narrowbit.quantize(tiny_model(architecture, dtype=torch.bfloat16).to(device), scheme)
    narrowbit.save(model, tmp_path / "first", format=format)
    loaded = narrowbit.load(tmp_path / "first").to(device)
    assert loaded.get_submodule(EXPERTS).is_stacked == (scheme != "nf4")
    assert_same_state(loaded, model)
    assert torch.equal(output(loaded, device), output(model, device))
    loaded.save_pretrained(tmp_path / "second")
    assert_same_tensors(tmp_path / "first", tmp_path / "second")
    assert block(tmp_path / "first") == block(tmp_path / "second")


@each_architecture
def test_each_float_tensor_of_an_expert_becomes_codes_and_scales(architecture, tmp_path):
    tiny_model(architecture).save_pretrained(tmp_path / "float")
    floats = load_file(tmp_path / "float" / "model.safetensors")
    folder = saved(quantized(architecture), tmp_path / "int8")
    tensors, (parent, projections) = load_file(folder / "model.safetensors"), STORED[architecture]
    weights = {name for name in floats if ".experts." in name}
    assert {f"{parent}.experts.3.{name}.weight" for name in projections} < weights
    scales = {f"{name}_scale" for name in weights}
    assert {name for name in tensors if ".experts." in name} == weights | scales
    for name in weights:
        assert tensors[name].dtype == torch.int8
        assert tensors[f"{name}_scale"].shape == (len(floats[name]), 1)
        assert relative_error(decode(tensors[name], tensors[f"{name}_scale"]), floats[name]) < 0.01
    assert torch.equal(tensors[f"{parent}.gate.weight"], floats[f"{parent}.gate.weight"])
    assert f"{parent}.gate" in block(folder)["ignore"]
    assert not any("experts" in entry for entry in block(folder)["ignore"])


@each_architecture
@pytest.mark.parametrize("skip", [["layers.0.mlp"], ["self_attn"]])
def test_partly_quantized_models(architecture, skip, tmp_path):
    model = quantized(architecture, skip=skip)
    loaded = narrowbit.load(saved(model, tmp_path / "first"))
    assert_same_state(loaded, model)
    assert_same_tensors(tmp_path / "first", saved(loaded, tmp_path / "second"))


@each_architecture
@pytest.mark.parametrize("scheme", ["fp8", "nf4"])
def test_quantizing_while_loading(architecture, scheme, tmp_path):
    tiny_model(architecture).save_pretrained(tmp_path / "float")
    config = narrowbit.NarrowbitConfig(scheme, skip=["layers.0.mlp"])
    loaded = narrowbit.load(tmp_path / "float", quantization_config=config)
    model = quantized(architecture, scheme, skip=["layers.0.mlp"])
    assert_same_state(loaded, model)
    assert_same_tensors(saved(loaded, tmp_path / "loaded"), saved(model, tmp_path / "model"))


def test_experts_with_a_scheme_of_their_own_are_targeted_together(tmp_path):
    model = narrowbit.quantize(quantized("qwen3_moe", "fp8", skip=["mlp"]), "int8")
    targets = block(saved(model, tmp_path))["config_groups"]["group_1"]["targets"]
    assert len(targets) == 2 * 3
    assert r"re:model\.layers\.1\.mlp\.experts\.\d+\.up_proj$" in targets
    assert_same_state(narrowbit.load(tmp_path), model)


@pytest.mark.filterwarnings("ignore:vLLM will refuse")
def test_an_expert_that_differs_from_the_others_keeps_its_scheme(tmp_path):
    model = quantized("qwen3_moe", "int4")
    odd = narrowbit.QuantizedLinear.from_float(torch.nn.Linear(64, 32, bias=False), "fp8")
    model.set_submodule(f"{EXPERTS}.2.up_proj", odd)
    assert_same_state(narrowbit.load(saved(model, tmp_path)), model)


def test_a_base_model_loads_from_the_files_of_a_whole_one(tmp_path):
    model = quantized()
    with edited_json(saved(model, tmp_path) / "config.json") as config:
        config["architectures"] = ["MixtralModel"]
    assert_same_state(narrowbit.load(tmp_path), model.model)


@each_architecture
def test_offloaded_experts_run_one_at_a_time(architecture, tmp_path):
    pytest.importorskip("accelerate", reason="offloading needs accelerate")
    model = quantized(architecture)
    places = dict.fromkeys(("embed_tokens", "layers.0", "norm", "rotary_emb"), "cpu")
    places = {f"model.{name}": place for name, place in (places | {"layers.1": "disk"}).items()}
    loaded = narrowbit.load(
        saved(model, tmp_path / "first"),
        device_map=places | {"lm_head": "cpu"},
        offload_folder=tmp_path / "offload",
    )
    assert [layer.mlp.experts.is_stacked for layer in loaded.model.layers] == [True, False]
    assert torch.equal(output(loaded), output(model))
    assert_same_tensors(tmp_path / "first", saved(loaded, tmp_path / "second"))


@each_architecture
@pytest.mark.parametrize("variant", ["block", "tensor", "static"])
def test_the_fp8_format(device, architecture, variant, tmp_path):
    """Files made here from its description, beside the float model of their decoded weights."""
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
    model = tiny_model(architecture, initializer_range=0.06, num_hidden_layers=1, **sizes)
    for name in ("fp8", "float"):
        model.save_pretrained(tmp_path / name)
    with edited_tensors(tmp_path / "fp8") as coded, edited_tensors(tmp_path / "float") as floats:
        for name in [name for name in floats if ".experts." in name]:
            grid = [size // 128 for size in floats[name].shape] if variant == "block" else []
            scales = (1 + 3 * torch.rand(grid)) / 1000
            coded[name] = (floats[name] * 400).to(FP8)
            coded[name + ("_scale_inv" if variant == "block" else "_scale")] = scales
            floats[name] = decode(coded[name], scales).float()
            if variant == "static":
                coded[name.replace("weight", "input_scale")] = torch.tensor(0.1)
    with edited_json(tmp_path / "fp8" / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "static" if variant == "static" else "dynamic",
            "weight_block_size": [128, 128] if variant == "block" else None,
        }
    loaded = narrowbit.load(tmp_path / "fp8").to(device)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float").to(device)
    ours, theirs = (own.model.layers[0].mlp for own in (loaded, reference))
    assert ours.experts.is_stacked == (variant != "static")
    x = torch.randn(1, 20, 256, device=device)
    assert relative_error(ours(x), theirs(x)) < 0.07
    assert_same_tensors(tmp_path / "fp8", saved(loaded, tmp_path / "again"))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("weight_scale", None, "is missing"),
        ("weight", None, "is missing"),
        ("weight_scale", lambda t: t[1:], "has shape"),
        ("weight_scale", lambda t: t * torch.nan, "holds nan"),
        ("weight_scale", lambda t: -t, "not a usable scale"),
        ("weight", lambda t: t.T.contiguous(), "has shape"),
        ("weight", lambda t: t.float(), "is F32"),
    ],
)
def test_a_damaged_tensor_is_named(name, change, cause, tmp_path):
    with edited_tensors(saved(quantized(), tmp_path)) as tensors:
        tensor = tensors.pop(f"{UP}.{name}")
        if change:
            tensors[f"{UP}.{name}"] = change(tensor)
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor {UP}\.{name} .*{cause}"):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize(
    "name", [f"{UP}.input_scale", f"{UP}.bias", UP.replace(".2.", ".4.") + ".weight_scale"]
)
def test_a_stray_tensor_is_named(name, tmp_path):
    with edited_tensors(saved(quantized(), tmp_path)) as tensors:
        tensors[name] = torch.ones(160)
    with pytest.raises(ValueError, match=f"tensor {name} "):
        narrowbit.load(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    with edited_tensors(saved(quantized(), tmp_path)) as tensors:
        for name in [name for name in tensors if name.startswith(UP.removesuffix("w3"))]:
            del tensors[name]
    with pytest.raises(ValueError, match=r"experts\.2\.w\d\.weight is missing"):
        narrowbit.load(tmp_path)


def test_experts_of_another_variant_load_only_as_floats(tmp_path):
    model = quantized("gpt_oss")
    assert torch.equal(output(narrowbit.load(saved(model, tmp_path))), output(model))
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{EXPERTS}.0.up_proj.weight"] = torch.ones(160, 64, dtype=torch.int8)
    with pytest.raises(
        ValueError, match=f"not supported for {EXPERTS}: its experts are transposed"
    ):
        narrowbit.load(tmp_path)


def test_codes_in_one_3d_tensor_are_refused(tmp_path):
    with edited_tensors(saved(quantized("gpt_oss"), tmp_path)) as tensors:
        tensors[f"{EXPERTS}.down_proj"] = tensors[f"{EXPERTS}.down_proj"].to(FP8)
    with pytest.raises(ValueError, match=rf"tensor {EXPERTS}\.down_proj is F8_E4M3"):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [("renumbered", "is missing"), ("absent", "is missing"), ("transposed", "has shape")],
)
def test_a_damaged_float_expert_is_named(is_quantized, damage, cause, tmp_path, capsys):
    if is_quantized:
        saved(quantized(scheme="fp8", skip=["experts"]), tmp_path)
    else:
        tiny_model("mixtral").save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        weight = tensors.pop(name := f"{UP}.weight")
        tensors |= {
            "renumbered": {name.replace(".2.", ".7."): weight},
            "transposed": {name: weight.T.contiguous()},
        }.get(damage, {})
    with pytest.raises(ValueError, match=f"tensor {name} {cause}"):
        narrowbit.load(tmp_path)
    assert main(["inspect", str(tmp_path)]) == 2
    assert f"tensor {name} {cause}" in capsys.readouterr().err


def test_a_config_without_experts_is_refused(tmp_path):
    with edited_json(saved(quantized(), tmp_path) / "config.json") as config:
        config["num_local_experts"] = 0
    with pytest.raises(ValueError, match=r"config\.json has none"):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize(
    ("scheme", "skip", "is_readable"),
    [
        *((scheme, None, True) for scheme in ("fp8", "fp8-weight", "int8-weight", "int4")),
        *((scheme, ["experts"], True) for scheme in ("fp8", "nf4")),
        *((scheme, None, False) for scheme in ("int8", "fp8-block", "nf4")),
        *((scheme, ["experts"], False) for scheme in ("int8", "int4")),
    ],
)
def test_saving_warns_unless_plain_transformers_reads_the_experts(
    scheme, skip, is_readable, tmp_path, recwarn
):
    pytest.importorskip("bitsandbytes" if scheme == "nf4" else "compressed_tensors")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    model = tiny_model("qwen3_moe", dtype=torch.bfloat16, **sizes, num_hidden_layers=1)
    saved(narrowbit.quantize(model, scheme, skip=skip), tmp_path)
    assert any("misreads" in str(warning.message) for warning in recwarn) != is_readable
    if is_readable:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        tokens = torch.randn(1, 20, 256).bfloat16()
        with torch.no_grad():
            assert relative_error(*(m.model.layers[0].mlp(tokens) for m in (theirs, model))) < 0.1


def test_saving_warns_of_experts_that_are_packed_in_two_ways(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=64)
    narrowbit.quantize(model, "int4", skip=[EXPERTS])
    with pytest.warns(UserWarning, match="misreads"):
        saved(narrowbit.quantize(model, "int8-weight"), tmp_path)
