"""What narrowbit cannot honour is refused by name; the rest is matched as the format says."""

import copy
import re

import pytest

import narrowbit
from checkpoint.foreign import VARIANTS, spec
from checkpoint.support import block, edited_json, quantized, saved
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.formats import read_block
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._nn import SCHEMES

GROUP = "config_groups.group_0"
WEIGHT = "global_quant_config.weight"


@pytest.fixture(scope="module")
def int8_block(tmp_path_factory):
    return block(saved(quantized(), tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def int4_block(tmp_path_factory):
    return block(saved(quantized(scheme="int4"), tmp_path_factory.mktemp("model")))


def changed(original, path, value):
    result = copy.deepcopy(original)
    *parents, key = path.split(".")
    holder = result
    for parent in parents:
        holder = holder[parent]
    holder[key] = value
    return result


def scheme_lookup(block):
    def scheme_of(name, classes=("Linear",)):
        coding = read_block(block, "config.json").coding_of(Layer((name,), classes, (128, 128)))
        return coding and coding.scheme

    return scheme_of


def assert_refused(block, cause):
    with pytest.raises(
        ValueError, match=f"^config.json: quantization_config: .*{re.escape(cause)}"
    ):
        read_block(block, "config.json")


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("quant_method", "aqlm", "quant_method 'aqlm' is not supported"),
        ("quant_method", "narrowbit", "quant_method 'narrowbit' is not supported"),
        ("transform_config", {"config_groups": {"u": {}}}, "transform_config is not supported"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config is not supported"),
        ("config_groups", {}, "config_groups is {}"),
        ("config_groups", {"W3A16": ["Linear"]}, "preset 'W3A16' is not supported"),
        ("ignore", "lm_head", "ignore is 'lm_head', but needs to be a list"),
        ("ignore", ["re:("], "broken regex 're:('"),
        (f"{GROUP}.format", "marlin-24", "format 'marlin-24' is not"),
        (f"{GROUP}.format", "dense", "format 'dense' is not supported"),
        (f"{GROUP}.weights", None, "weights is None"),
        (f"{GROUP}.weights.num_bits", 6, "weights.num_bits 6 is not supported"),
        (f"{GROUP}.weights", {"type": "float", "symmetric": False}, "asymmetric float weights"),
        (f"{GROUP}.weights.group_size", 64, "group_size 64"),
        (f"{GROUP}.weights.rotation", "hadamard", "weights.rotation is not supported"),
        (f"{GROUP}.weights.conv1d_needs_narrowbit", {"version": 2}, "version is 2, but"),
        (f"{GROUP}.input_activations.rotation", 1, "input_activations.rotation is not"),
    ],
)
def test_unsupported_block(int8_block, path, value, cause):
    assert_refused(changed(int8_block, path, value), cause)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("weights.num_bits", 3, "num_bits 3 is not supported"),
        ("weights.type", "float", "type 'float' is not supported"),
        ("weights.strategy", "tensor", "strategy 'tensor' is not supported"),
        ("weights.group_size", 24, "group_size 24 is not supported"),
        ("weights.dynamic", True, "dynamic True is not supported"),
        ("weights.block_structure", [128, 128], "block_structure [128, 128] is not supported"),
    ],
)
def test_unsupported_packed_group(int4_block, path, value, cause):
    assert_refused(changed(int4_block, f"{GROUP}.{path}", value), cause)


@pytest.mark.parametrize(
    ("variant", "path", "value", "cause"),
    [
        ("quark w8a8", f"{WEIGHT}.dtype", "fp8_e5m2", "weight.dtype 'fp8_e5m2' is not supported"),
        ("quark w8a8", f"{WEIGHT}.dtype", "int4", "int4 weight.qscheme 'per_tensor' is not"),
        ("quark w8a8", f"{WEIGHT}.is_dynamic", True, "is_dynamic True is not"),
        ("quark w8a8", f"{WEIGHT}.zero_point_type", "float32", "zero_point_type 'float32'"),
        ("quark w8a8", WEIGHT, [spec("int8"), spec("int8")], "in stages (int8 per_tensor, then"),
        ("quark w8a8", "global_quant_config.bias", spec("int8"), "a quantized bias is not"),
        ("quark w8a8", "export.weight_format", "fake_quantized", "'fake_quantized' is not"),
        ("quark w8a8", "quant_mode", "fx_graph_mode", "quant_mode 'fx_graph_mode' is not"),
        ("quark w8a8", "algo_config", [{"name": "svdquant"}], "name 'svdquant' is not"),
        ("quark w8a8", "algo_config", {"name": "quarot"}, "name 'quarot' is not"),
        ("quark w8a8", "algo_config", [{"name": "rotation", "r4": True}], "at run time (r4)"),
        ("quark w8a8", "layer_quant_config", {"*": {"weight": spec("mx6")}}, "['*']: weight.dtype"),
        ("quark int8 channels", f"{WEIGHT}.ch_axis", 1, "weight.ch_axis 1 is not"),
        ("quark int4", f"{WEIGHT}.ch_axis", 0, "weight.ch_axis 0 is not"),
        ("quark int4", "export.pack_method", "zigzag", "pack_method 'zigzag' is not"),
        ("quark mxfp4", f"{WEIGHT}.scale_format", "e5m3", "scale_format 'e5m3' is not"),
        ("quark mxfp4", f"{WEIGHT}.group_size", 16, "mxfp4 weight.group_size 16 is not"),
        ("compressed nvfp4", "config_groups.a.weights.group_size", 32, "group_size 32 is not"),
        ("fp8 blocks", "fmt", "e5m2", "fmt 'e5m2' is not"),
        ("fp8 blocks", "weight_block_size", [128], "needs to be two sizes"),
        ("gptq", "bits", 8, "bits 8 is not"),
        ("gptq", "checkpoint_format", "marlin", "checkpoint_format 'marlin' is not"),
        ("gptq", "adapter", {"name": "lora"}, "adapter is not"),
        ("gptq", "dynamic", {"+:.*down_proj": {"bits": 8}}, "dynamic has options for"),
        ("awq", "version", "gemv", "version 'gemv' is not"),
        ("awq", "zero_point", False, "zero_point false is supported only"),
    ],
)
def test_unsupported_foreign_block(variant, path, value, cause):
    assert_refused(changed(VARIANTS[variant].block, path, value), cause)


@pytest.mark.parametrize(
    ("path", "value", "what"),
    [
        ("kv_cache_scheme", {"num_bits": 8}, "quantization of the KV cache"),
        (f"{GROUP}.output_activations", {"num_bits": 8}, "quantization of outputs"),
        (f"{GROUP}.input_activations.type", "float", "8-bit float quantization of inputs"),
        (f"{GROUP}.input_activations.strategy", "channel", "inputs per channel"),
    ],
)
def test_what_is_not_applied_is_named(int8_block, path, value, what):
    assert not read_block(int8_block, "").unapplied
    (unapplied,) = read_block(changed(int8_block, path, value), "").unapplied
    assert what in unapplied.what


def test_packed_presets_and_orderings_that_leave_no_trace(int4_block):
    groups = {"W4A16_ASYM": ["a"], "W4A16": ["b"]}
    scheme_of = scheme_lookup(changed(int4_block, "config_groups", groups))
    assert [scheme_of(name).name for name in "ab"] == ["int4 (zero points)", "int4"]
    scheme_of = scheme_lookup(changed(int4_block, f"{GROUP}.weights.actorder", "weight"))
    assert scheme_of("model.layers.0.mlp.up_proj").name == "int4 (groups of 64)"


def test_8_bit_bitsandbytes_is_refused():
    with pytest.raises(ValueError, match="load_in_8bit is not supported"):
        read_block({"quant_method": "bitsandbytes", "load_in_8bit": True}, "")


def paths(node, prefix=""):
    for key, value in node.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from paths(value, f"{prefix}{key}.")


@pytest.mark.parametrize(
    "name",
    [
        "int8_block",
        "int4_block",
        "quark uint8",
        "quark fp8 blocks",
        "quark int4",
        "quark mxfp4",
        "compressed nvfp4",
        "fp8 blocks",
        "gptq",
        "awq",
    ],
)
def test_any_value_anywhere_is_read_or_clearly_refused(name, request):
    original = VARIANTS[name].block if name in VARIANTS else request.getfixturevalue(name)
    outcomes = set()
    for path in paths(original):
        for value in (None, True, -1, 0.5, "", "x", [], [[]], ["x"], {}, {"x": []}):
            try:
                scheme_lookup(changed(original, path, value))("a")
                outcomes.add("read")
            except CheckpointError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_order_of_targets(int8_block):
    groups = {"W8A8": ["Linear"], "FP8_DYNAMIC": ["re:.*proj"], "FP8_BLOCK": ["a.up_proj", "re:z"]}
    ignore = ["re:b", "up_proj", "Router"]
    scheme_of = scheme_lookup({**int8_block, "config_groups": groups, "ignore": ignore})
    assert scheme_of("a.up_proj") == SCHEMES["fp8-block"]
    assert scheme_of("z.up_proj") == SCHEMES["fp8"]
    assert scheme_of("a.b.dense") == SCHEMES["int8"]
    assert scheme_of("b.up_proj") is None
    assert scheme_of("a.gate", ("Router", "Linear")) is None
    assert scheme_of("a.c_proj", ("Conv1D",)) is None


@pytest.mark.parametrize(
    ("architecture", "path", "value", "cause"),
    [
        ("llama", "quant_method", "hqq", "config.json: quantization_config: quant_method 'hqq'"),
        ("llama", f"{GROUP}.targets", ["nothing"], "targets none of the linear layers"),
        ("gemma", "ignore", [], "lm_head, which is not supported: its weight is tied"),
        ("mamba", "ignore", ["lm_head"], "MambaMixer uses its weight directly"),
    ],
)
def test_load_refuses(architecture, path, value, cause, tmp_path):
    with edited_json(saved(quantized(architecture), tmp_path) / "config.json") as config:
        config["quantization_config"] = changed(config["quantization_config"], path, value)
    with pytest.raises(ValueError, match=cause):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize("options", [{"use_safetensors": False}, {"state_dict": {}}])
def test_load_refuses_option(options, tmp_path):
    with pytest.raises(ValueError, match=f"load does not take {next(iter(options))}="):
        narrowbit.load(tmp_path, **options)
