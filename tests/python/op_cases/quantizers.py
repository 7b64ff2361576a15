"""The 8-bit quantizers and their inverse, bit for bit."""

import math
from functools import partial

import torch

import op_reference as reference
from narrowbit import ops
from narrowbit.compat import aiter
from op_cases.case import Case, cases_of, dense, output
from op_reference import FNUZ, FP8, assert_same_bits, poisoned

CODES = (torch.int8, FP8, FNUZ)


def equals(expected):
    return lambda result: assert_same_bits(result, expected)


def tokens_of(draw):
    return draw.activations(*draw.leading(70, 600), draw.size(draw.pick(300, 3000), 6000))


def matrix_of(draw):
    return draw.activations(draw.tokens(150, 1200), draw.size(draw.pick(300, 1500), 2500))


def scale_shape(draw, rows, columns, may_vary_along_rows=True):
    blocks = math.ceil(columns / 128)
    varying = [(rows, blocks), (math.ceil(rows / 128), blocks)] if may_vary_along_rows else []
    return draw.pick((1,), (rows,), (rows, 1), *varying)


def empty_results(shape, code, device):
    return poisoned(shape, code, device), poisoned((*shape[:-1], 1), torch.float32, device)


@cases_of(ops, "quantize_per_token")
def per_token(op, draw):
    code, has_out = draw.pick(*CODES), draw.maybe()
    x = matrix_of(draw) if has_out else tokens_of(draw)
    smoothing = draw.maybe(draw.gaussian(x.shape[-1]))
    check = equals(reference.per_token(x, code, smoothing))
    if not has_out:
        return Case(partial(op, dtype=code), check, input=x, smoothing=smoothing)

    def call(codes, scales, **operands):
        return op(**operands, out=(codes, scales))

    codes, scales = empty_results(x.shape, code, x.device)
    out = {"codes": output(codes), "scales": dense(scales, is_output=True)}
    return Case(call, check, input=x, smoothing=smoothing, **out)


def routed_tokens(draw):
    """Some of the ids lie just outside the table."""
    tokens, columns, experts = draw.tokens(20, 700), draw.size(1100, 1100), draw.size(9, 140)
    ids = draw.integers(-1, experts + 1, tokens, draw.size(4))
    return draw.activations(tokens, columns), draw.gaussian(experts, columns), ids


def routed_results(x, table, ids, unwritten, truncate=False):
    """Codes [m, topk, n] and scales, which stay as in `unwritten` for an id outside the table."""
    codes, scales = (part.cpu().clone() for part in unwritten)
    table, ids = table.cpu(), ids.cpu().long()
    found = reference.per_token(x, codes.dtype, table[ids.clamp(0, len(table) - 1)], truncate)
    is_known = ((ids >= 0) & (ids < len(table)))[..., None]
    merged = found[0].view(torch.int8).where(is_known, codes.view(torch.int8))
    return merged.view(codes.dtype), found[1].where(is_known, scales)


@cases_of(ops, "quantize_topk")
def topk(op, draw):
    (x, table, ids), code, order = (
        routed_tokens(draw),
        draw.pick(*CODES),
        draw.pick("token", "slot"),
    )
    zeros = torch.zeros(*ids.shape, x.shape[1]).to(code), torch.zeros(*ids.shape, 1)
    expected = routed_results(x[:, None], table, ids, zeros)
    if order == "slot":
        expected = tuple(part.transpose(0, 1) for part in expected)
    call = partial(op, dtype=code, order=order)
    return Case(call, equals(expected), input=x, smoothing=table, expert_ids=ids)


@cases_of(ops, "quantize_per_token_asymmetric")
def asymmetric(op, draw):
    x = tokens_of(draw)
    return Case(op, equals(reference.asymmetric(x)), input=x)


@cases_of(ops, "quantize_static")
def static(op, draw):
    x, scale, code = tokens_of(draw), draw.scales(1), draw.pick(torch.int8, *CODES)
    zero = (
        draw.maybe(draw.integers(-128, 128, 1, dtype=torch.int32)) if code == torch.int8 else None
    )
    check = equals(reference.static(x, scale, code, zero))
    return Case(partial(op, dtype=code), check, input=x, scale=scale, zero_point=zero)


@cases_of(ops, "quantize_per_group")
def per_group(op, draw):
    x, code, power_of_two = tokens_of(draw), draw.pick(*CODES), draw.pick(False, True)
    check = equals(reference.per_group(x, code, power_of_two))
    return Case(partial(op, dtype=code, power_of_two=power_of_two), check, input=x)


@cases_of(ops, "quantize_weight")
def weight(op, draw):
    x, code, granularity = matrix_of(draw), draw.pick(*CODES), draw.pick(*reference.PER_GRANULARITY)
    check = equals(reference.PER_GRANULARITY[granularity](x, code))
    return Case(partial(op, dtype=code, granularity=granularity), check, weight=x)


@cases_of(ops, "dequantize")
def dequantize(op, draw):
    shape, code, dtype = (
        (draw.tokens(200, 1200), draw.size(500, 2500)),
        draw.pick(*CODES),
        draw.dtype(),
    )
    codes = draw.placed(reference.encode(torch.randn(shape) * 50, code))
    zeros = draw.maybe(draw.integers(-128, 128, draw.pick(1, shape[0]), 1, dtype=torch.int32))
    zeros = zeros if code == torch.int8 else None
    scales = draw.scales(*scale_shape(draw, *shape))
    values = codes.cpu().float() - (0 if zeros is None else zeros.cpu())
    check = equals((values * reference.spread(scales.cpu(), shape)).to(dtype))
    return Case(partial(op, dtype=dtype), check, codes=codes, scales=scales, zero_points=zeros)


def rounding_of(draw):
    truncate = draw.pick(False, True)
    return {"rounding": "truncate" if truncate else "nearest"}, truncate


@cases_of(aiter, "pertoken_quant")
def pertoken_quant(op, draw):
    x, code, (options, truncate) = tokens_of(draw), draw.pick(*CODES), rounding_of(draw)
    smoothing = draw.maybe(draw.gaussian(*x.shape[-draw.pick(1, 2) :]))
    scale = draw.maybe(draw.scales(*draw.pick((1,), (*x.shape[:-1], 1), x.shape[-1:])))
    if scale is None:
        expected = reference.per_token(x, code, smoothing, truncate)
    else:
        smoothed = x.cpu().float() * (1 if smoothing is None else smoothing.cpu())
        expected = (
            reference.encode(smoothed / scale.cpu().expand(x.shape).contiguous(), code, truncate),
            scale,
        )
    call = partial(op, quant_dtype=code, **options)
    return Case(call, equals(expected), x=x, scale=scale, x_scale=smoothing)


def writing(op, *outputs, **options):
    def call(**operands):
        op(**operands, **options)
        return tuple(operands[name] for name in outputs)

    return call


@cases_of(aiter, "smoothquant_fwd")
def smoothquant_fwd(op, draw):
    x, code, (options, truncate) = matrix_of(draw), draw.pick(*CODES), rounding_of(draw)
    smoothing = draw.gaussian(x.shape[1])
    codes, scales = empty_results(x.shape, code, x.device)
    check = equals(reference.per_token(x, code, smoothing, truncate))
    out = {"out": output(codes), "y_scale": dense(scales, is_output=True)}
    return Case(writing(op, *out, **options), check, input=x, x_scale=smoothing, **out)


@cases_of(aiter, "moe_smoothquant_fwd")
def moe_smoothquant_fwd(op, draw):
    (x, table, ids), (options, truncate) = routed_tokens(draw), rounding_of(draw)
    results = empty_results((*ids.shape, x.shape[1]), draw.pick(*CODES), x.device)
    expected = routed_results(x[:, None], table, ids, results, truncate)
    check = equals(tuple(part.transpose(0, 1).reshape(part.shape) for part in expected))
    out = {"out": dense(results[0], is_output=True), "y_scale": dense(results[1], is_output=True)}
    return Case(writing(op, *out, **options), check, input=x, x_scale=table, topk_ids=ids, **out)


@cases_of(aiter, "smooth_per_token_scaled_quant")
def smooth_per_token_scaled_quant(op, draw):
    (x, table, ids), (options, truncate) = routed_tokens(draw), rounding_of(draw)
    x = draw.activations(*ids.shape, x.shape[1])
    results = empty_results(x.shape, draw.pick(*CODES), x.device)
    hashed = draw.maybe(draw.integers(-1, len(table), len(table), dtype=torch.int32))
    limit = draw.maybe(draw.integers(0, ids.numel() + 2, 1, dtype=torch.int32))
    experts = ids.cpu().long()
    if hashed is not None:
        experts = torch.cat([hashed.cpu(), torch.tensor([-1])])[experts]
    if limit is not None:
        experts = experts.where(torch.arange(ids.numel()).view(ids.shape) < limit.cpu(), -1)
    out = {"out": dense(results[0], is_output=True), "scales": dense(results[1], is_output=True)}
    return Case(
        writing(op, *out, **options),
        equals(routed_results(x, table, experts, results, truncate)),
        input=x,
        smooth_scale=table,
        smooth_scale_map=ids,
        smooth_scale_map_hash=dense(hashed),
        num_rows=limit,
        **out,
    )
