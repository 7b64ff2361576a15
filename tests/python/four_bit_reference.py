"""The 4-bit formats in plain PyTorch, and weights to test products with."""

import dataclasses
import functools

import torch
from torch.nn.functional import pad

from narrowbit.ops import FourBitTensor

FORMATS = ["nf4", "fp4", "int4"]
BLOCK_SIZES = [32, 64, 128, 256, 512, 1024, 2048, 4096]


def _from_hex(words):
    return torch.tensor([int(word, 16) for word in words.split()]).int().view(torch.float32)


_FP4_MAGNITUDES = torch.tensor([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
TABLES = {
    "nf4": _from_hex(
        "BF800000 BF3239B1 BF066B30 BECA32A0 BE91A24D BE3D353F BDBA7871 00000000 "
        "3DA2FAFF 3E24CAE3 3E7C04DD 3EAD033A 3EE1A4B8 3F1007AB 3F3913B3 3F800000"
    ),
    "fp4": torch.cat([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
    "int4": torch.arange(-8.0, 8.0),
}
THRESHOLDS = {
    "nf4": _from_hex(
        "BF591CD9 BF1C5270 BEEB8480 BEADEA76 BE703CEC BE0D38BC BD3A7871 3D22FAFF "
        "3DF64863 3E5067E0 3E9582D4 3EC753F9 3F006D03 3F248DAF 3F5C89D9"
    ),
    "fp4": _from_hex("3B2AAAB9 3DB00000 3E555555 3E955555 3ED55556 3F155550 3F555555"),
}


def _nested_table():
    tenth, magnitudes = torch.tensor(0.1), []
    for exponent in range(7):
        n = 2**exponent
        step, j = ((1 - tenth) / n).double(), torch.arange(n + 1).double()
        # float64 holds these products and sums exactly, so the cast rounds as an fma does.
        edges = torch.where(j < (n + 1) // 2, step * j + tenth, 1 - step * (n - j)).float()
        magnitudes.append((edges[:-1] + edges[1:]) / 2 * torch.tensor(10.0 ** (exponent - 6)))
    positive = torch.cat(magnitudes)
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])


NESTED_TABLE = _nested_table()
NESTED_BORDERS = (NESTED_TABLE[:-1] + NESTED_TABLE[1:]) * 0.5


def _blocks(values, size):
    return pad(values.flatten(), (0, -values.numel() % size)).view(-1, size)


def _spread(values, size, count):
    return values.flatten().repeat_interleave(size)[:count]


def _normalized(blocks):
    amax = blocks.abs().amax(1, keepdim=True)
    reciprocal = 1 / amax
    return torch.where(reciprocal.isfinite(), blocks * reciprocal, 0.0), amax.flatten()


def _pack_words(codes):
    """Eight codes along the last dimension to an int32, from its low bits up."""
    runs = codes.long().unflatten(-1, (-1, 8))
    return (runs << torch.arange(0, 32, 4, device=codes.device)).sum(-1).int()


def _unpack_words(words):
    shifts = torch.arange(0, 32, 4, device=words.device, dtype=torch.int32)
    return ((words[..., None] >> shifts) & 15).flatten(-2)


def pack(codes, format):
    if format == "int4":
        return _pack_words(codes)
    pairs = _blocks(codes, 2)
    return (pairs[:, :1] << 4 | pairs[:, 1:]).to(torch.uint8)


def unpack(tensor):
    if tensor.format == "int4":
        return _unpack_words(tensor.codes).flatten().long()
    packed = tensor.codes.flatten()
    codes = torch.stack([packed >> 4, packed & 15], 1).flatten()
    return codes[: torch.Size(tensor.shape).numel()].long()


def quantize(x, format, block_size=64, scale_dtype=None):
    shape, blocks = tuple(x.shape), _blocks(x.cpu().float(), block_size)
    if format == "int4":
        amax = blocks.abs().amax(1, keepdim=True)
        scales = (amax / torch.full_like(amax, 7.5)).to(scale_dtype or x.dtype)
        scales = torch.where(scales == 0, 1, scales)
        codes = (blocks / scales.float()).round().clamp(-8, 7).nan_to_num() + 8
        scales = scales.view(shape[0], shape[1] // block_size)
        return FourBitTensor(format, shape, pack(codes.view(shape), format), scales, block_size)
    units, scales = _normalized(blocks)
    if format == "nf4":
        codes = (THRESHOLDS[format] < units[..., None]).sum(-1)
    else:
        ranks = (THRESHOLDS[format] < units.abs()[..., None]).sum(-1)
        codes = torch.tensor([0, 1, 6, 7, 4, 5, 2, 3])[ranks] + 8 * (units < 0)
    codes = codes.flatten()[: x.numel() + x.numel() % 2]
    return FourBitTensor(format, shape, pack(codes, format), scales, block_size)


def nest(tensor, offset):
    """Double quantization. The offset is given, since the order of its sum is free."""
    offset = offset.cpu()
    units, nested_scales = _normalized(_blocks(tensor.scales - offset.reshape(()), 256))
    units = units.flatten()[: len(tensor.scales), None]
    below = (units > NESTED_BORDERS).sum(1)
    is_tie = (units == NESTED_BORDERS).any(1)
    return dataclasses.replace(
        tensor,
        scales=(below + (is_tie & (below % 2 == 1))).to(torch.uint8),
        nested_table=NESTED_TABLE,
        nested_scales=nested_scales,
        nested_offset=offset,
    )


def dequantize(tensor):
    """fp32 values, on the tensor's device."""
    values = TABLES[tensor.format].to(tensor.codes.device)[unpack(tensor)]
    scales = tensor.scales.flatten().float()
    if tensor.nested_scales is not None:
        outer = _spread(tensor.nested_scales, tensor.nested_block_size, len(scales))
        scales = tensor.nested_table[scales.long()] * outer + tensor.nested_offset.reshape(())
    if tensor.zero_points is not None:
        zero_points = _unpack_words(tensor.zero_points.T).T[: tensor.shape[0]] - 8
        values = values - _spread(zero_points, tensor.block_size, len(values))
    return (values * _spread(scales, tensor.block_size, len(values))).view(tensor.shape)


def tensors_of(tensor):
    fields = {field.name: getattr(tensor, field.name) for field in dataclasses.fields(tensor)}
    return {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}


def with_each_tensor(tensor, change):
    changed = {name: change(value) for name, value in tensors_of(tensor).items()}
    return dataclasses.replace(tensor, **changed)


# Each way to store a weight: its format, its scales' dtype, and whether it has zero points.
KINDS = {
    "nf4": ("nf4", torch.float32, False),
    "nf4-nested": ("nf4", torch.uint8, False),
    "fp4": ("fp4", torch.float32, False),
    "fp4-nested": ("fp4", torch.uint8, False),
    "int4-fp16": ("int4", torch.float16, False),
    "int4-bf16": ("int4", torch.bfloat16, False),
    "int4-fp32": ("int4", torch.float32, False),
    "int4-fp16-zeros": ("int4", torch.float16, True),
    "int4-bf16-zeros": ("int4", torch.bfloat16, True),
    "int4-fp32-zeros": ("int4", torch.float32, True),
}
# The codes whose values every float format holds exactly.
EXACT_CODES = {"nf4": [0, 7, 15], "fp4": [0, 3, 5, 7, 8, 11, 13, 15], "int4": list(range(16))}


def kinds_for(columns, block_size):
    return [kind for kind in KINDS if columns % block_size == 0 or KINDS[kind][0] != "int4"]


def random_weight(
    kind, shape, block_size, device, *, exact_scales=False, exact_codes=False, nested_block_size=256
):
    """Random codes, scales and zero points. Exact scales are 1/8, 1/4, 1/2 or 1, once decoded."""
    format, scale_dtype, has_zero_points = KINDS[kind]
    randint = functools.partial(torch.randint, device=device)

    def random_scales(count):
        if exact_scales:
            return 1 / (1 << randint(4, (count,)))
        return torch.rand(count, device=device) / 8 + 1 / 32

    choices = torch.tensor(EXACT_CODES[format] if exact_codes else range(16), device=device)
    codes = pack(choices[randint(len(choices), shape)], format)
    blocks = -(-torch.Size(shape).numel() // block_size)
    weight = functools.partial(
        FourBitTensor, format, shape, codes, block_size=block_size, zero_points=None
    )
    if format == "int4":
        rows, groups = shape[0], shape[1] // block_size
        zero_points = _pack_words(randint(16, (groups, -(-rows // 8) * 8))).T.contiguous()
        scales = random_scales(blocks).view(rows, groups).to(scale_dtype)
        return weight(scales, zero_points=zero_points if has_zero_points else None)
    if scale_dtype != torch.uint8:
        return weight(random_scales(blocks))
    # Each quarter of the table decodes to such scales only with its own nested scale.
    factors, offset = torch.tensor([1.0, 2.0, 4.0, 8.0], device=device), 3 / 32
    quarters = randint(4, (-(-blocks // nested_block_size),))
    entries = 64 * _spread(quarters, nested_block_size, blocks) + randint(64, (blocks,))
    if not exact_scales:
        factors = factors * 1.1
    return weight(
        entries.to(torch.uint8),
        nested_table=(random_scales(256) - offset) / factors.repeat_interleave(64),
        nested_scales=factors[quarters],
        nested_offset=torch.tensor(offset, device=device),
        nested_block_size=nested_block_size,
    )


def product_excess(actual, x, weight, bias=None):
    """Each element's distance from the float64 product, over the distance that is allowed.

    Forming a 16-bit weight takes up to three roundings. `x` has random signs, so their effects add
    up as a root of squares, with a deviation near 0.4 epsilon; ten times that is allowed. So are
    the result's own rounding and the error of an fp32 sum.
    """
    x, weight, info = x.double(), weight.double(), torch.finfo(actual.dtype)
    exact = x @ weight.T + (0.0 if bias is None else bias.double())
    assert actual.shape == exact.shape
    allowed = (
        4 * info.eps * (x.square() @ weight.square().T).sqrt()
        + info.eps * (exact.abs() + info.tiny)
        + 2**-18 * x.norm(dim=-1, keepdim=True) * weight.norm(dim=1)
    )
    return ((actual.double() - exact).abs() / allowed).nan_to_num(float("inf"))


def assert_close_product(actual, x, weight, bias=None):
    excess = product_excess(actual, x, weight, bias)
    assert (excess <= 1).all(), f"{(excess > 1).sum()} elements are off, up to {excess.max():.3g}x"
