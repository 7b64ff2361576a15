"""What narrowbit cannot honour is refused by name; the rest is matched as the format says."""

import copy
import re

import pytest

import narrowbit
from checkpoint.support import block, edited_json, quantized, saved
from narrowbit._checkpoint.description import CheckpointError, Layer
from narrowbit._checkpoint.formats import read_block
from narrowbit._nn import SCHEMES

GROUP = "config_groups.group_0"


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


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("quant_method", "gptq", "quant_method 'gptq' is not supported"),
        ("quant_method", "narrowbit", "quant_method 'narrowbit' is not supported"),
        ("kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme is not supported"),
        ("transform_config", {"config_groups": {"u": {}}}, "transform_config is not supported"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config is not supported"),
        ("config_groups", {}, "config_groups is {}"),
        ("config_groups", {"W4A16": ["Linear"]}, "preset 'W4A16' is not supported"),
        ("ignore", "lm_head", "ignore is 'lm_head', but must be a list"),
        ("ignore", ["re:("], "broken regex 're:('"),
        (f"{GROUP}.format", "pack-quantized", "pack-quantized weights.num_bits 8 is not"),
        (f"{GROUP}.format", "nvfp4-pack-quantized", "format 'nvfp4-pack-quantized' is not"),
        (f"{GROUP}.format", "dense", "format 'dense' is not supported"),
        (f"{GROUP}.output_activations", {"num_bits": 8}, "output_activations is not supported"),
        (f"{GROUP}.weights", None, "weights is None"),
        (f"{GROUP}.weights.num_bits", 4, "weights.num_bits 4 is not supported"),
        (f"{GROUP}.weights.symmetric", False, "asymmetric weights"),
        (f"{GROUP}.weights.group_size", 64, "group_size 64"),
        (f"{GROUP}.weights.rotation", "hadamard", "weights.rotation is not supported"),
        (f"{GROUP}.weights.conv1d_needs_narrowbit", {"version": 2}, "{'version': 2} is not"),
        (f"{GROUP}.input_activations.symmetric", False, "asymmetric input_activations"),
        (f"{GROUP}.input_activations.type", "float", "input_activations.type 'float'"),
        (f"{GROUP}.input_activations.strategy", "tensor", "strategy 'tensor', dynamic True"),
        (
            f"{GROUP}.input_activations",
            {"strategy": "group", "group_size": 128, "dynamic": True},
            "int weights per channel with group activations",
        ),
    ],
)
def test_unsupported_block(int8_block, path, value, cause):
    with pytest.raises(
        ValueError, match=f"^config.json: quantization_config: .*{re.escape(cause)}"
    ):
        read_block(changed(int8_block, path, value), "config.json")


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("weights.actorder", "group", "actorder 'group' orders the columns by g_idx"),
        ("weights.actorder", True, "actorder True orders the columns by g_idx"),
        ("weights.num_bits", 3, "num_bits 3 is not supported"),
        ("weights.type", "float", "type 'float' is not supported"),
        ("weights.strategy", "channel", "strategy 'channel' is not supported"),
        ("weights.group_size", 16, "group_size 16 is not supported"),
        ("weights.dynamic", True, "dynamic True is not supported"),
        ("weights.block_structure", [128, 128], "block_structure is not supported"),
        ("input_activations", {"num_bits": 8}, "input_activations with pack-quantized weights"),
    ],
)
def test_unsupported_packed_group(int4_block, path, value, cause):
    with pytest.raises(ValueError, match=f"^config.json: .*group_0.*{re.escape(cause)}"):
        read_block(changed(int4_block, f"{GROUP}.{path}", value), "config.json")


def test_packed_presets_and_orderings_that_leave_no_trace(int4_block):
    groups = {"W4A16_ASYM": ["a"], "W4A16": ["b"]}
    scheme_of = read_block(changed(int4_block, "config_groups", groups), "")
    assert [scheme_of(Layer((name,))).name for name in "ab"] == ["int4 (zero points)", "int4"]
    layer = Layer(("model.layers.0.mlp.up_proj",))
    scheme_of = read_block(changed(int4_block, f"{GROUP}.weights.actorder", "weight"), "")
    assert scheme_of(layer).name == "int4 (groups of 64)"


def test_8_bit_bitsandbytes_is_refused():
    with pytest.raises(ValueError, match="load_in_8bit is not supported"):
        read_block({"quant_method": "bitsandbytes", "load_in_8bit": True}, "")


def paths(node, prefix=""):
    for key, value in node.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from paths(value, f"{prefix}{key}.")


@pytest.mark.parametrize("original", ["int8_block", "int4_block"])
def test_any_value_anywhere_is_read_or_clearly_refused(original, request):
    original, outcomes = request.getfixturevalue(original), set()
    for path in paths(original):
        for value in (None, True, -1, 0.5, "", "x", [], [[]], ["x"], {}, {"x": []}):
            try:
                read_block(changed(original, path, value), "config.json")(Layer(("a",)))
                outcomes.add("read")
            except CheckpointError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_order_of_targets(int8_block):
    groups = {"W8A8": ["Linear"], "FP8_DYNAMIC": ["re:.*proj"], "FP8_BLOCK": ["a.up_proj", "re:z"]}
    ignore = ["re:b", "up_proj", "Router"]
    scheme_of = read_block({**int8_block, "config_groups": groups, "ignore": ignore}, "")
    assert scheme_of(Layer(("a.up_proj",))) == SCHEMES["fp8-block"]
    assert scheme_of(Layer(("z.up_proj",))) == SCHEMES["fp8"]
    assert scheme_of(Layer(("a.b.dense",))) == SCHEMES["int8"]
    assert scheme_of(Layer(("b.up_proj",))) is None
    assert scheme_of(Layer(("a.gate",), ("Router", "Linear"))) is None
    assert scheme_of(Layer(("a.c_proj",), ("Conv1D",))) is None


@pytest.mark.parametrize(
    ("architecture", "path", "value", "cause"),
    [
        ("llama", "quant_method", "awq", "config.json: quantization_config: quant_method 'awq'"),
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


@pytest.mark.parametrize(
    "options", [{"use_safetensors": False}, {"quantization_config": {}}, {"tp_plan": "auto"}]
)
def test_load_refuses_option(options, tmp_path):
    with pytest.raises(ValueError, match=f"load does not take {next(iter(options))}="):
        narrowbit.load(tmp_path, **options)
