"""Rotary embeddings, the cache and decode attention, against float64."""

import torch

import attention_reference
import op_reference as reference
from guarded_memory import bits
from narrowbit import ops
from op_cases.case import Case, cases_of, output, rows
from op_cases.fused import as_rows
from op_reference import FP8, assert_tokens, poisoned


def head_counts(draw):
    key_heads = draw.size(4)
    return key_heads * draw.pick(1, 2, 3, 4, 7), key_heads


def assert_cached(values, scales, exact, dtype, start):
    """The tokens that fit are written from `start` on, and nothing else is."""
    places = torch.arange(values.shape[2]) - start
    is_written = ((places >= 0) & (places < exact.shape[2])).to(values.device)
    for part in (values, scales):
        assert part is None or reference.is_poisoned(bits(part)[:, :, ~is_written])
    written = bits(values)[:, :, is_written].view(values.dtype)
    tokens = written, None if scales is None else scales[:, :, is_written, None]
    exact = exact[:, :, places.to(values.device)[is_written]]
    assert_tokens(tokens, exact, dtype, None if scales is None else FP8)


@cases_of(ops, "rotate_heads")
def rotate_heads(op, draw):
    batch, (heads, key_heads), tokens = draw.size(3), head_counts(draw), draw.tokens(9, 90)
    size, dtype, device = draw.size(256, step=16), draw.dtype(), draw.device
    pairing, has_scales = draw.pick("halves", "neighbours"), draw.pick(False, False, True)
    counts = {"query": heads, "key": key_heads, **draw.pick({}, {"value": key_heads})}
    if has_scales:
        counts["value"] = key_heads
    inputs = {
        name: draw.gaussian(batch, count, tokens, size, dtype=dtype)
        for name, count in counts.items()
    }
    extras = {}
    if draw.pick(True, True, False):
        shape, kind = (draw.pick(1, batch), tokens, size), draw.dtype()
        extras |= {name: draw.gaussian(*shape, dtype=kind) for name in ("cos", "sin")}
    if draw.maybe():
        extras |= {
            f"{name}_norm": draw.gaussian(size, dtype=draw.dtype()) for name in ("query", "key")
        }
    capacity = tokens + draw.pick(0, 3, 20)
    start = draw.maybe(draw.integers(-2, capacity + 1, 1, dtype=torch.int64))

    outputs = {"query_out": rows(poisoned(inputs["query"].shape, dtype, device), is_output=True)}
    for name in list(inputs)[1:]:
        shape = batch, key_heads, capacity, size
        cache = poisoned(shape, FP8 if has_scales else dtype, device)
        outputs[f"{name}_out"] = rows(cache, is_output=True)
        if has_scales:
            outputs[f"{name}_scales"] = output(poisoned(shape[:3], torch.float32, device))

    def call(**given):
        def both(first, second):
            return (given[first], given[second]) if first in given else None

        op(
            *(given.get(name) for name in ("query", "key", "value", "cos", "sin")),
            out=tuple(given.get(name) for name in ("query_out", "key_out", "value_out")),
            pairing=pairing,
            norms=both("query_norm", "key_norm"),
            eps=1e-3,
            start=given.get("start"),
            cache_scales=both("key_scales", "value_scales"),
        )
        return {name: given[name] for name in outputs}

    def check(written):
        for name, values in inputs.items():
            exact = values.double()
            if f"{name}_norm" in extras:
                exact = exact / (exact.square().mean(-1, keepdim=True) + 1e-3).sqrt()
                exact = exact * extras[f"{name}_norm"]
            if "cos" in extras and name != "value":
                exact = attention_reference.rotated(exact, extras["cos"], extras["sin"], pairing)
            first = 0 if start is None or name == "query" else int(start)
            assert_cached(
                written[f"{name}_out"], written.get(f"{name}_scales"), exact, dtype, first
            )

    return Case(call, check, **as_rows(**inputs, **extras), start=start, **outputs)


@cases_of(ops, "decode_attention")
def decode_attention(op, draw):
    batch, (heads, key_heads) = draw.tokens(4), head_counts(draw)
    size, dtype, capacity = draw.size(256, step=16), draw.dtype(), draw.size(200, 1500)
    query = draw.gaussian(batch, heads, size, dtype=dtype)
    length = draw.integers(0, capacity + 1, 1, dtype=torch.int64)
    mask, window = draw.maybe(draw.flags(batch, capacity)), draw.maybe(draw.size(capacity))
    scale, code = draw.maybe(-0.7 / size**0.5), draw.pick(None, None, torch.int8, FP8)

    places = torch.arange(capacity, device=draw.device).expand(batch, -1)
    shown = (places < length) & (places >= length - (window or capacity))
    shown = (shown if mask is None else shown & mask)[:, None, :, None]
    has_scales, cache, exact = draw.maybe(), {}, []
    for name in ("key", "value"):
        floats = torch.randn(batch, key_heads, capacity, size).to(dtype)
        if has_scales:
            codes, scales = (part.to(draw.device) for part in reference.per_token(floats, FP8))
            cache |= {
                f"{name}s": rows(codes),
                f"{name}_scales": scales.where(shown, torch.nan)[..., 0],
            }
            exact.append(codes.double() * scales)
        else:
            exact.append(floats.to(draw.device))
            cache[f"{name}s"] = rows(exact[-1].where(shown, torch.nan))

    def call(key_scales=None, value_scales=None, **operands):
        scales = None if key_scales is None else (key_scales, value_scales)
        return op(**operands, scale=scale, window=window, cache_scales=scales, quantize=code)

    def check(tokens):
        out = attention_reference.exact(query[:, :, None], *exact, shown.mT, scale=scale)[0]
        assert_tokens(tokens, out.flatten(1), dtype, code)

    return Case(call, check, query=rows(query), **cache, length=length, mask=mask)
