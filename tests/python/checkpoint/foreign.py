"""Writes other producers' checkpoints from the formats' descriptions, without narrowbit's code.

A variant is a config block and a function from a float weight to its tensors and what they decode
to. tests/round_trips checks most of the same variants against the real packages.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from safetensors.torch import save_file

from tiny_models import tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj"
FP8 = torch.float8_e4m3fn
RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}
NATURAL, INTERLEAVED = range(8), (0, 2, 4, 6, 1, 3, 5, 7)
INPUT_SCALE, INPUT_ZERO_POINT = 1 / 32, -21


@dataclass
class Variant:
    block: dict
    encode: object
    scheme: str  # of the layer UP
    round_input: object = None  # what the block does to a layer's input
    unapplied: str | None = None
    extra: dict = field(default_factory=dict)  # tensors outside the linear layers


def write(variant, folder, model=None):
    """Returns the float model that the checkpoint stands for."""
    model = model or tiny_model(**SIZES, attention_bias=True)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()} | variant.extra
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and path != "lm_head":
            tensors, decoded = variant.encode(state.pop(f"{path}.weight").float())
            layer.weight.data = decoded.to(model.dtype)
            state |= {f"{path}.{name}": t.contiguous().clone() for name, t in tensors.items()}
            if variant.round_input:
                layer.register_forward_pre_hook(lambda _, inputs: variant.round_input(inputs[0]))
    model.config.quantization_config = variant.block
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return model


def rounded(weight, dtype, span, symmetric=True, groups=None):
    """Codes, scales, zero points and the decoded weight. A span of None takes in the whole side."""
    row_of, column_of = (
        torch.arange(size) // (side or size) for size, side in zip(weight.shape, span, strict=True)
    )
    column_of = column_of if groups is None else groups.long()
    cell = row_of[:, None] * (column_of.max() + 1) + column_of
    grid = (row_of.max() + 1, column_of.max() + 1)
    amax = (
        torch.zeros(grid)
        .flatten()
        .scatter_reduce(0, cell.flatten(), weight.abs().flatten(), "amax")
    )
    if dtype == "fp8_e4m3":
        scales, zeros = (amax / 440).half().float(), torch.zeros_like(amax)
        codes = (weight / scales[cell]).to(FP8).float()
    else:
        low, high = RANGES[dtype]
        scales = (amax / (high - low) * (2 if symmetric else 3)).half().float()
        middle = torch.full_like(amax, (low + high + 1) // 2)
        zeros = middle if symmetric else torch.randint(low, high + 1, amax.shape).float()
        codes = ((weight / scales[cell]).round() + zeros[cell]).clamp(low, high)
    return codes, scales.view(grid), zeros.view(grid), (codes - zeros[cell]) * scales[cell]


def pack(values, order=NATURAL):
    """Packs each row into int32 words. Field i of a word holds value `order[i]` of its run."""
    bits, values = 32 // len(order), values.numpy().astype(np.int64)
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % len(order))))
    fields = [(values[:, j :: len(order)] % 2**bits) << (bits * i) for i, j in enumerate(order)]
    return torch.from_numpy(sum(fields).astype(np.uint32).view(np.int32))


def shuffled_groups(columns, size):
    return (torch.randperm(columns) // size).int()


def static_int8(x, zero_point=0):
    codes = ((x / INPUT_SCALE).round() + zero_point).clamp(-128, 127)
    return (codes - zero_point) * INPUT_SCALE


def dynamic_fp8(x, columns=None):
    if columns:
        return torch.cat([dynamic_fp8(part) for part in x.split(columns, -1)], -1)
    scale = x.abs().amax(-1, keepdim=True) / 448
    return (x / scale).to(FP8).float() * scale


def whole_fp8(x):
    return dynamic_fp8(x.flatten()).view(x.shape)


def static_fp8(x):
    return (x / INPUT_SCALE).clamp(-448, 448).to(FP8).float() * INPUT_SCALE


def asymmetric_tokens(x):
    low, high = x.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / 255
    zero_point = (-128 - low / scale).round()
    return (((x / scale).round() + zero_point).clamp(-128, 127) - zero_point) * scale


def spec(dtype, qscheme="per_tensor", **fields):
    axis = {"per_channel": 0, "per_group": -1}.get(qscheme)
    usual = {"is_dynamic": False, "ch_axis": axis, "group_size": None, "symmetric": True}
    return {"dtype": dtype, "qscheme": qscheme, **usual, **fields}


def quark_block(weight, inputs=None, pack_method="reorder", **more):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs, "bias": None},
        "layer_quant_config": {},
        "exclude": ["lm_head"],
        "export": {"pack_method": pack_method, "weight_format": "real_quantized"},
        **more,
    }


def quark_tensors(weight, own, inputs=None, order=INTERLEAVED):
    dtype, qscheme = own["dtype"], own["qscheme"]
    size = own["group_size"] if own["group_size"] != -1 else None
    spans = {"per_tensor": (None, None), "per_block": own.get("block_size")}
    codes, scales, zeros, decoded = rounded(
        weight, dtype, spans.get(qscheme, (1, size)), own["symmetric"]
    )
    if qscheme == "per_group":
        codes, scales, zeros = codes.T, scales.T, zeros.T
    elif qscheme != "per_block":
        scales, zeros = scales.squeeze(), zeros.squeeze()
    tensors = {"weight_scale": scales.half()}
    if dtype == "fp8_e4m3":
        tensors["weight"] = codes.to(FP8)
    elif dtype.endswith("8"):
        tensors["weight"], tensors["weight_zero_point"] = (
            t.to(getattr(torch, dtype)) for t in (codes, zeros)
        )
    else:
        tensors["weight"] = pack(codes, order)
        tensors["weight_zero_point"] = (
            pack(zeros, order) if zeros.ndim == 2 else pack(zeros[None], order)[0]
        )
    if inputs and not inputs["is_dynamic"]:
        tensors["input_scale"] = torch.tensor(INPUT_SCALE)
        if inputs["dtype"] in RANGES:
            zero = (
                0 if inputs["symmetric"] else INPUT_ZERO_POINT + 128 * (inputs["dtype"] == "uint8")
            )
            tensors["input_zero_point"] = torch.tensor(zero, dtype=getattr(torch, inputs["dtype"]))
    return tensors, decoded


def quark(scheme, weight, inputs=None, round_input=None, pack_method="reorder", **more):
    order = INTERLEAVED if pack_method == "reorder" else NATURAL
    encode = partial(quark_tensors, own=weight, inputs=inputs, order=order)
    return Variant(quark_block(weight, inputs, pack_method), encode, scheme, round_input, **more)


def two_stage_tensors(weight):
    tensors, decoded = quark_tensors(weight / 0.003, spec("int4", "per_channel"))
    inner = tensors["weight_scale"].float()
    tensors["weight_zero_point_2"] = tensors.pop("weight_zero_point")
    decoded = (decoded / inner[:, None]).round() * (inner[:, None] * 0.003)
    return tensors | {"weight_scale_2": inner, "weight_scale": torch.tensor(0.003)}, decoded


def compressed_tensors(weight, own, inputs, packed):
    bits, symmetric, size = (
        own.get("num_bits", 8),
        own.get("symmetric", True),
        own.get("group_size"),
    )
    spans = {"tensor": (None, None), "block": own.get("block_structure")}
    span = spans.get(own["strategy"], (1, None if size == -1 else size))
    groups = shuffled_groups(weight.shape[1], size) if own.get("actorder") else None
    dtype = "fp8_e4m3" if own.get("type") == "float" else f"int{bits}"
    codes, scales, zeros, decoded = rounded(weight, dtype, span, symmetric, groups)
    tensors = {"weight_scale": scales.half()}
    if packed:
        order, offset = range(32 // bits), 2 ** (bits - 1)
        tensors["weight_packed"] = pack(codes + offset, order)
        tensors["weight_shape"] = torch.tensor(weight.shape)
        zeros = pack(zeros.T + offset, order).T
    else:
        tensors["weight"] = codes.to(FP8 if dtype == "fp8_e4m3" else torch.int8)
        zeros = zeros.to(torch.int8)
    tensors |= {} if symmetric else {"weight_zero_point": zeros}
    tensors |= {} if groups is None else {"weight_g_idx": groups}
    if inputs and not inputs.get("dynamic"):
        tensors["input_scale"] = torch.tensor([INPUT_SCALE])
        tensors["input_zero_point"] = torch.tensor([INPUT_ZERO_POINT], dtype=torch.int8)
    return tensors, decoded


def compressed(scheme, weights, inputs=None, round_input=None, packed=True, **more):
    block = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if packed else "naive-quantized",
        "config_groups": {
            "a": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        },
        "ignore": ["lm_head"],
    }
    encode = partial(compressed_tensors, own=weights, inputs=inputs, packed=packed)
    return Variant(block, encode, scheme, round_input, **more)


def fp8(scheme, round_input, span, names, extra=None, **keys):
    def encode(weight):
        codes, scales, _, decoded = rounded(weight, "fp8_e4m3", span)
        if keys.get("scale_fmt") == "ue8m0":
            exponents = scales.log2().ceil()
            spread = (2**exponents).repeat_interleave(128, 0).repeat_interleave(128, 1)
            decoded = codes * spread[: len(codes), : codes.shape[1]]
            scales = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
        tensors = {"weight": codes.to(FP8), names[0]: scales if span[0] else scales.squeeze()}
        return tensors | {name: torch.tensor(INPUT_SCALE) for name in names[1:]}, decoded

    unapplied = keys.pop("unapplied", None)
    block = {"quant_method": "fp8", **keys}
    return Variant(block, encode, scheme, round_input, unapplied, extra or {})


def gptq(scheme, size, sym, **keys):
    def encode(weight):
        columns = weight.shape[1]
        groups = torch.arange(columns).int() // (size if size > 0 else columns)
        if keys.get("desc_act"):
            groups = shuffled_groups(columns, size)
        codes, scales, zeros, decoded = rounded(weight, "uint4", (1, None), sym, groups)
        zeros = zeros - int(keys.get("checkpoint_format") != "gptq_v2")
        tensors = {"qweight": pack(codes).T, "qzeros": pack(zeros.T), "scales": scales.T.half()}
        return tensors | {"g_idx": groups}, decoded

    block = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": sym, **keys}
    return Variant(block, encode, scheme, extra={f"{UP}.bias": torch.zeros(192).half()})


def awq(scheme, dtype, **keys):
    def encode(weight):
        codes, scales, zeros, decoded = rounded(weight, dtype, (1, 64), dtype == "int4")
        tensors = {"scales": scales.T.half(), "qzeros": pack(zeros.T, INTERLEAVED)}
        return tensors | {"qweight": pack(codes.T, INTERLEAVED)}, decoded

    return Variant({"quant_method": "awq", "bits": 4, "group_size": 64, **keys}, encode, scheme)


def e2m1_tensors(weight, size, codes_name, factor_name):
    """Random codes and scales, as only decoding matters."""
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    grid = (len(weight), weight.shape[1] // size)
    tensors = {codes_name: codes[:, ::2] + 16 * codes[:, 1::2]}
    if size == 32:
        tensors["weight_scale"] = torch.randint(118, 122, grid, dtype=torch.uint8)
        scales = 2.0 ** (tensors["weight_scale"].float() - 127)
    else:
        tensors["weight_scale"] = (torch.rand(grid) * 448).to(FP8)
        is_divisor, divisor = factor_name == "weight_global_scale", torch.tensor([30011.0])
        tensors[factor_name] = divisor if is_divisor else 1 / divisor[0]
        scales = tensors["weight_scale"].float() * (1 / divisor)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8] * (1.0 - 2 * (codes > 7))
    return tensors, values * scales.repeat_interleave(size, 1)


def quark_e2m1(scheme, size, scale_format, *later):
    own = spec("fp4", "per_group", group_size=size, scale_format=scale_format)
    block = quark_block([own, *later] if later else own, own | DYNAMIC)
    encode = partial(e2m1_tensors, size=size, codes_name="weight", factor_name="weight_scale_2")
    return Variant(block, encode, scheme, unapplied="fp4 quantization of inputs")


def compressed_e2m1(scheme, size, strategy, dynamic=None, **more):
    own = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": size}
    block = compressed(scheme, own, dynamic and own | {"dynamic": dynamic}).block
    names = {"codes_name": "weight_packed", "factor_name": "weight_global_scale"}
    encode = partial(e2m1_tensors, size=size, **names)
    return Variant(block | {"format": f"{scheme}-pack-quantized"}, encode, scheme, **more)


ASYM, DYNAMIC = {"symmetric": False}, {"is_dynamic": True}
CHANNELS, FOUR_BITS = {"strategy": "channel"}, {"num_bits": 4, "strategy": "group"}
WHOLE, BLOCKS = (None, None), (128, 128)
shifted_int8 = partial(static_int8, zero_point=INPUT_ZERO_POINT)
grouped_fp8 = partial(dynamic_fp8, columns=128)

VARIANTS = {
    "quark w8a8": quark("int8-static (per tensor)", spec("int8"), spec("int8"), static_int8),
    "quark int8 channels": quark("int8-weight", spec("int8", "per_channel")),
    "quark uint8": quark(
        "int8-static (per tensor, zero points, input zero points)",
        spec("uint8", **ASYM),
        spec("uint8", **ASYM),
        shifted_int8,
    ),
    "quark asymmetric tokens": quark(
        "int8 (zero points, input zero points)",
        spec("int8", "per_channel", **ASYM),
        spec("int8", "per_channel", ch_axis=1, **DYNAMIC, **ASYM),
        asymmetric_tokens,
    ),
    "quark int8 groups": quark(
        "int8-weight (groups of 64)", spec("int8", "per_group", group_size=64)
    ),
    "quark fp8 static": quark(
        "fp8-static (per tensor)", spec("fp8_e4m3"), spec("fp8_e4m3"), static_fp8
    ),
    "quark fp8 tokens": quark(
        "fp8",
        spec("fp8_e4m3", "per_channel"),
        spec("fp8_e4m3", "per_channel", ch_axis=1, **DYNAMIC),
        dynamic_fp8,
    ),
    "quark fp8 dynamic": quark(
        "fp8 (per tensor, inputs per tensor)",
        spec("fp8_e4m3"),
        spec("fp8_e4m3", **DYNAMIC),
        whole_fp8,
    ),
    "quark fp8 blocks": quark(
        "fp8-block",
        spec("fp8_e4m3", "per_block", block_size=[128, 128]),
        spec("fp8_e4m3", "per_group", group_size=128, **DYNAMIC),
        grouped_fp8,
    ),
    "quark int4": quark("int4 (groups of 32)", spec("int4", "per_group", group_size=32)),
    "quark uint4 in order": quark(
        "int4 (groups of 64, zero points)",
        spec("uint4", "per_group", group_size=64, **ASYM),
        pack_method="order",
    ),
    "quark int4 rows": quark("int4", spec("int4", "per_group", group_size=-1), pack_method=None),
    "quark uint4 channels": quark("int4 (zero points)", spec("uint4", "per_channel", **ASYM)),
    "quark w4a8": Variant(
        quark_block([spec("fp8_e4m3"), spec("int4", "per_channel")], spec("fp8_e4m3", **DYNAMIC)),
        two_stage_tensors,
        "int4",
        unapplied="fp8_e4m3 quantization of inputs",
    ),
    "quark mixed types": quark(
        "int8-weight (per tensor)", spec("int8"), spec("fp8_e4m3"), unapplied="to int8 weights"
    ),
    "quark mxfp4": quark_e2m1("mxfp4", 32, "e8m0"),
    "quark nvfp4": quark_e2m1("nvfp4", 16, "float32", spec("fp8_e4m3", is_scale_quant=True)),
    "compressed mxfp4": compressed_e2m1("mxfp4", 32, "group"),
    "compressed nvfp4": compressed_e2m1(
        "nvfp4",
        16,
        "tensor_group",
        "local",
        unapplied="4-bit float quantization of inputs",
        extra={f"{UP}.input_global_scale": torch.tensor([90.0])},
    ),
    "compressed w8a16": compressed(
        "int8-weight (groups of 128)", {"strategy": "group", "group_size": 128}
    ),
    "compressed packed asymmetric": compressed("int8-weight (zero points)", CHANNELS | ASYM),
    "compressed asymmetric groups": compressed(
        "int8-weight (groups of 32, zero points)",
        {"strategy": "group", "group_size": 32} | ASYM,
        packed=False,
    ),
    "compressed asymmetric inputs": compressed(
        "int8-static (input zero points)",
        CHANNELS,
        {"strategy": "tensor"} | ASYM,
        shifted_int8,
        packed=False,
    ),
    "compressed small blocks": compressed(
        "fp8-weight (groups of 64)",
        {"type": "float", "strategy": "block", "block_structure": [48, 64]},
        packed=False,
    ),
    "compressed int4 channels": compressed("int4 (zero points)", FOUR_BITS | CHANNELS | ASYM),
    "compressed int4 rows": compressed("int4", FOUR_BITS | {"group_size": -1}),
    "compressed int4 groups of 96": compressed(
        "int4 (groups of 32)", FOUR_BITS | {"group_size": 96}
    ),
    "compressed int4 in bytes": compressed(
        "int4 (groups of 64, zero points)", FOUR_BITS | {"group_size": 64} | ASYM, packed=False
    ),
    "compressed actorder": compressed(
        "int4 (groups of 32, reordered)", FOUR_BITS | {"group_size": 32, "actorder": "group"}
    ),
    "fp8 blocks": fp8(
        "fp8-block", grouped_fp8, BLOCKS, ["weight_scale_inv"], weight_block_size=[128, 128]
    ),
    "fp8 undeclared blocks": fp8("fp8-block", grouped_fp8, BLOCKS, ["scale"]),
    "fp8 exponents": fp8(
        "fp8-block",
        grouped_fp8,
        BLOCKS,
        ["weight_scale_inv"],
        scale_fmt="ue8m0",
        unapplied="powers of two",
    ),
    "fp8 as vllm": fp8(
        "fp8-static (per tensor)",
        static_fp8,
        WHOLE,
        ["weight_scale", "input_scale"],
        {"model.layers.0.self_attn.kv_scale": torch.tensor(0.5)},
        activation_scheme="static",
        unapplied="KV cache",
    ),
    "fp8 as transformers": fp8(
        "fp8-static (per tensor)",
        static_fp8,
        WHOLE,
        ["weight_scale_inv", "activation_scale"],
        activation_scheme="static",
        weight_block_size=None,
    ),
    "fp8 dynamic": fp8("fp8 (per tensor)", dynamic_fp8, WHOLE, ["weight_scale"]),
    "fp8 weights": fp8(
        "fp8-weight (per tensor)", None, WHOLE, ["weight_scale"], activation_scheme=None
    ),
    "gptq": gptq("int4 (groups of 64)", 64, True),
    "gptq rows": gptq("int4 (zero points)", -1, False),
    "gptq v2": gptq("int4 (groups of 32, zero points)", 32, False, checkpoint_format="gptq_v2"),
    "gptq desc_act": gptq("int4 (groups of 64, zero points, reordered)", 64, False, desc_act=True),
    "awq": awq("int4 (groups of 64, zero points)", "uint4", version="GEMM"),
    "awq from quark": awq(
        "int4 (groups of 64)",
        "int4",
        zero_point=False,
        pack_method="reorder",
    ),
}
