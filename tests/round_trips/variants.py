"""For each package: a recipe, the scheme that it loads as, and what a warning names, if any."""

TENSOR = {"qscheme": "per_tensor"}
CHANNEL = {"qscheme": "per_channel", "ch_axis": 0}
TOKEN = {"qscheme": "per_channel", "ch_axis": 1, "is_dynamic": True}
DYNAMIC = TENSOR | {"is_dynamic": True}
INT8, UINT8, FP8 = ({"dtype": dtype} for dtype in ("int8", "uint8", "fp8_e4m3"))
INT4, UINT4 = {"dtype": "int4"}, {"dtype": "uint4", "symmetric": False}
ASYM = {"symmetric": False}


def groups(size):
    return {"qscheme": "per_group", "ch_axis": -1, "group_size": size}


def template(scheme, **options):
    return {"template": {"scheme": scheme, **options}}


def specs(*both, **more):
    return {"specs": both, **more}


QUARK = {
    "int8": (template("int8"), "int8-static (per tensor)"),
    "fp8": (template("fp8"), "fp8-static (per tensor)"),
    "ptpc_fp8": (template("ptpc_fp8"), "fp8"),
    "int8 per token": (specs(INT8 | CHANNEL, INT8 | TOKEN), "int8"),
    "int8 weights": (specs(INT8 | CHANNEL), "int8-weight"),
    "int8 dynamic": (specs(INT8 | TENSOR, INT8 | DYNAMIC), "int8 (per tensor, inputs per tensor)"),
    "fp8 dynamic": (specs(FP8 | CHANNEL, FP8 | DYNAMIC), "fp8 (inputs per tensor)"),
    "static asymmetric inputs": (
        specs(INT8 | CHANNEL, INT8 | TENSOR | ASYM),
        "int8-static (input zero points)",
    ),
    "asymmetric tokens": (specs(INT8 | CHANNEL, INT8 | TOKEN | ASYM), "int8 (input zero points)"),
    "asymmetric weights": (specs(INT8 | CHANNEL | ASYM), "int8-weight (zero points)"),
    "uint8": (
        specs(UINT8 | TENSOR | ASYM, UINT8 | TENSOR | ASYM),
        "int8-static (per tensor, zero points, input zero points)",
    ),
    "symmetric uint8": (
        specs(UINT8 | CHANNEL, UINT8 | TENSOR),
        "int8-static (zero points, input zero points)",
    ),
    "int8 groups": (specs(INT8 | groups(128)), "int8-weight (groups of 128)"),
    "uint8 groups": (specs(UINT8 | groups(32) | ASYM), "int8-weight (groups of 32, zero points)"),
    "int4": (template("int4_wo_128"), "int4"),
    "int4 in order": (template("int4_wo_32") | {"pack_method": "order"}, "int4 (groups of 32)"),
    "uint4": (template("uint4_wo_64"), "int4 (groups of 64, zero points)"),
    "uint4 in order": (template("uint4_wo_128") | {"pack_method": "order"}, "int4 (zero points)"),
    "asymmetric int4": (specs(INT4 | groups(128) | ASYM), "int4 (zero points)"),
    "int4 per channel": (template("int4_wo_per_channel"), "int4"),
    "uint4 per channel": (template("uint4_wo_per_channel"), "int4 (zero points)"),
    "per layer": (
        specs(
            INT8 | CHANNEL,
            INT8 | TOKEN,
            layers={"*down_proj": [UINT4 | groups(64)], "*.o_proj": [FP8 | TENSOR, FP8 | TENSOR]},
            exclude=["*.0.mlp.gate_proj"],
        ),
        "int8",
    ),
    "as fp8": (template("fp8") | {"custom_mode": "fp8"}, "fp8-static (per tensor)"),
    "as awq": (template("uint4_wo_128") | {"custom_mode": "awq"}, "int4 (zero points)"),
    "as signed awq": (template("int4_wo_128") | {"custom_mode": "awq"}, "int4"),
    "kv cache": (template("fp8", kv_cache_scheme="fp8"), "fp8-static (per tensor)", "KV cache"),
    "int4_fp8": (template("int4_fp8"), "int4", "fp8_e4m3 quantization of inputs"),
    "mxfp4 weights": (template("mxfp4_weight_only") | {"pack_method": "order"}, "mxfp4"),
    "mxfp4": (template("mxfp4"), "mxfp4", "fp4 quantization of inputs"),
    "nvfp4": (template("nvfp4"), "nvfp4", "fp4 quantization of inputs"),
    "int4_wa_64": (template("int4_wa_64"), "int4 (groups of 64)", "int4 quantization of inputs"),
}


def preset(name, **more):
    return {"targets": "Linear", "scheme": name, **more}


def group(weights, inputs=None):
    own = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"config_groups": {"group_0": own}}


BY_CHANNEL, FOUR_BITS = {"strategy": "channel"}, {"num_bits": 4}
LLMCOMPRESSOR = {
    "W8A8": (preset("W8A8"), "int8"),
    "FP8": (preset("FP8"), "fp8-static (per tensor)"),
    "FP8_DYNAMIC": (preset("FP8_DYNAMIC"), "fp8"),
    "FP8_BLOCK": (preset("FP8_BLOCK"), "fp8-block"),
    "W8A16": (preset("W8A16"), "int8-weight (groups of 128)"),
    "W4A16": (preset("W4A16"), "int4"),
    "W4A16_ASYM": (preset("W4A16_ASYM"), "int4 (zero points)"),
    "packed channels": (group(BY_CHANNEL), "int8-weight"),
    "packed asymmetric channels": (group(BY_CHANNEL | ASYM), "int8-weight (zero points)"),
    "int4 channels": (group(FOUR_BITS | BY_CHANNEL), "int4"),
    "int4 asymmetric channels": (group(FOUR_BITS | BY_CHANNEL | ASYM), "int4 (zero points)"),
    "static asymmetric inputs": (
        group(BY_CHANNEL, {"strategy": "tensor"} | ASYM),
        "int8-static (input zero points)",
    ),
    "asymmetric both": (
        group(BY_CHANNEL | ASYM, {"strategy": "token", "dynamic": True} | ASYM),
        "int8 (zero points, input zero points)",
    ),
    "dynamic per tensor": (
        group(BY_CHANNEL, {"strategy": "tensor", "dynamic": True}),
        "int8 (inputs per tensor)",
    ),
    "kv cache": (
        preset("FP8_DYNAMIC", kv_cache_scheme={"type": "float", "strategy": "tensor"}),
        "fp8",
        "KV cache",
    ),
    "MXFP4A16": (preset("MXFP4A16"), "mxfp4"),
    "NVFP4A16": (preset("NVFP4A16"), "nvfp4"),
    "NVFP4": (preset("NVFP4"), "nvfp4", "4-bit float quantization of inputs"),
    "W4A8": (preset("W4A8"), "int4", "8-bit int quantization of inputs"),
}

GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4}
PACKERS = {
    "gptq": (GPTQ | {"group_size": 128, "sym": True}, "int4"),
    "gptq rows": (GPTQ | {"group_size": -1, "sym": False}, "int4 (zero points)"),
    "gptq desc_act": (
        GPTQ | {"group_size": 32, "sym": False, "desc_act": True},
        "int4 (groups of 32, zero points, reordered)",
    ),
    "awq": (AWQ | {"group_size": 64, "version": "gemm"}, "int4 (groups of 64, zero points)"),
}

TRANSFORMERS = {"blocks": ({"weight_block_size": (128, 128)}, "fp8-block")}

VARIANTS = {
    "quark": QUARK,
    "llmcompressor": LLMCOMPRESSOR,
    "packers": PACKERS,
    "transformers": TRANSFORMERS,
}
