"""Attention and its quantizers in plain PyTorch, and tools to compare against them."""

import itertools
import math

import torch
from torch.nn.functional import pad

from op_reference import FP8, encode

HALVES = [torch.float16, torch.bfloat16]
ANCHORS = [None, "top-left", "bottom-right"]
TOKEN_AT_POSITION = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]


def in_layout(tensor, layout):
    """Turns HND into `layout`, or back."""
    return tensor.transpose(1, 2) if layout == "NHD" else tensor


def _divide(a, b):
    """With a Python number on either side, PyTorch may multiply by a reciprocal."""
    a, b = torch.broadcast_tensors(torch.as_tensor(a), torch.as_tensor(b))
    return a.contiguous() / b.contiguous()


def token_groups(x, group, mean=None, factor=1.0, pad_to=None):
    z = x.cpu().float() * torch.tensor(factor, dtype=torch.float32)
    if mean is not None:
        z = z - mean.cpu().float()[:, :, None]
    tokens = z.shape[2]
    z = pad(z, (0, 0, 0, -tokens % (pad_to or group))).unflatten(2, (-1, group))
    amax = z.abs().amax((3, 4), keepdim=True).clamp(min=1e-7)
    codes = encode(z * _divide(127.0, amax), torch.int8).flatten(2, 3)[:, :, :tokens]
    return codes, _divide(amax, 127.0)[..., 0, 0]


def less_mean(v, mean):
    return (v.cpu().float() - mean.cpu().float()[:, :, None]).to(v.dtype).half()


def channels(v, mean=None, max_code=448.0):
    """Codes [b, h, d, padded tokens] and scales. The mean is given: its sum has no set order."""
    z = v.cpu().float().mT
    if mean is not None:
        z = z - mean.cpu()[..., None]
    amax = pad(z.abs(), (0, 1)).amax(-1, keepdim=True)
    factor = _divide(max_code, amax)
    codes = encode(torch.where(factor.isfinite(), z * factor, 0.0), FP8).view(torch.uint8)
    runs = pad(codes, (0, -z.shape[-1] % 64)).unflatten(-1, (-1, 16))
    scales = torch.where(factor.isfinite(), _divide(amax, max_code), 0.0)
    return runs[..., TOKEN_AT_POSITION].flatten(-2).view(FP8), scales[..., 0]


def gaussian(*shape, dtype=torch.bfloat16, device="cpu"):
    """Drawn on the CPU, so that every device gets the same values."""
    return torch.randn(shape).to(dtype).to(device)


def operands(
    queries, keys, device, *, size=64, value_size=None, batch=1, heads=(2, 2), dtype=torch.bfloat16
):
    return (
        gaussian(batch, heads[0], queries, size, dtype=dtype, device=device),
        gaussian(batch, heads[1], keys, size, dtype=dtype, device=device),
        gaussian(batch, heads[1], keys, value_size or size, dtype=dtype, device=device),
    )


def counting(query, key, value):
    """Operands of the same shapes, with which an output counts the keys that its query sees.

    Every score is 0, and key j has a 1 in channel j modulo the head size. No rounding to 8 bits
    loses anything, so a single wrong key shows.
    """
    tokens, size = value.shape[-2:]
    ones = torch.arange(tokens)[:, None] % size == torch.arange(size)
    return torch.zeros_like(query), key, torch.empty_like(value).copy_(ones.expand(value.shape))


def exact(query, key, value, mask=None, *, scale=None, causal=None):
    """In float64: the output, the log-sum-exp, and how large each output's terms are together."""
    repeats = query.shape[1] // key.shape[1]
    key, value = (t.double().repeat_interleave(repeats, 1) for t in (key, value))
    scores = query.double() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal is not None:
        queries, keys = scores.shape[-2:]
        shift = {"top-left": 0, "bottom-right": keys - queries}[causal]
        scores = scores.where(scores.new_ones(queries, keys).tril(shift) > 0, -math.inf)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).where(lse[..., None] != -math.inf, 0.0)
    return weights @ value, lse, (weights.square() @ value.square()).sqrt()


def cosine(actual, expected):
    actual, expected = actual.double().flatten(), expected.double().flatten()
    return float(actual @ expected / (actual.norm() * expected.norm()))


def relative_l1(actual, expected):
    return float((actual.double() - expected).abs().sum() / expected.abs().sum())


def _assert_within(error, allowed, what):
    wrong = ~(error <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} {what} are off, from {wrong.nonzero()[0].tolist()} "
        f"to {wrong.nonzero()[-1].tolist()}, by up to {(error / allowed)[wrong].max():.3g}x "
        "what is allowed"
    )


def _assert_close_lse(lse, expected, tolerance):
    assert (lse.shape, lse.dtype) == (expected.shape, torch.float32)
    error = (lse - expected).abs().where(lse != expected, 0.0)
    _assert_within(error, tolerance + 1e-5 * expected.abs().nan_to_num(posinf=0), "log-sum-exps")


def assert_attends(result, query, key, value, mask=None, **options):
    """Judges each row of a result, and each head, for scores of about unit variance.

    Rounding P and V to fp8 moves each term of a sum by 3.7%, at random. A row's error is
    thus near 4% of the norm of its terms, and strays further the fewer channels there are.
    """
    out, lse = result if isinstance(result, tuple) else (result, None)
    expected, expected_lse, terms = exact(query, key, value, mask, **options)
    assert (out.shape, out.dtype, out.device) == (expected.shape, query.dtype, query.device)
    error, reach = out - expected, torch.maximum(terms, expected.abs())
    size = out.shape[-1]
    _assert_within(error.norm(dim=-1), (0.1 + 0.15 / size**0.5) * reach.norm(dim=-1), "rows")
    if size >= 32 and out.shape[-2] >= 32:
        _assert_within(error.norm(dim=(2, 3)), 0.05 * reach.norm(dim=(2, 3)), "heads")
    if lse is not None:
        _assert_close_lse(lse, expected_lse, 0.08)


def assert_counts(result, query, key, value, mask=None, **options):
    """Judges each element of a result for `counting` operands, under a mask that only hides."""
    out, lse = result
    expected, expected_lse, _ = exact(query, key, value, mask, **options)
    _assert_within((out - expected).abs(), 0.02 * expected, "counts")
    _assert_close_lse(lse, expected_lse, 1e-3)


def misaligned(tensor):
    """The same values one element past an aligned address, with an odd token stride."""
    wider = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] // 2 * 2 + 3), 1)
    return wider[..., 1 : 1 + tensor.shape[-1]].copy_(tensor)


def _amid_nans(tensor):
    batch, heads, tokens, size = tensor.shape
    larger = tensor.new_full((batch, 2 * heads, tokens + 200, size + 64), math.nan)
    return larger[:, ::2, 8 : 8 + tokens, 32 : 32 + size].copy_(tensor)


# Each gives the same [b, h, tokens, channels] values in other memory.
VIEWS = {
    "tokens outermost": lambda t: t.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "NHD": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "every other token": lambda t: t.repeat_interleave(2, 2)[:, :, ::2],
    "every other channel": lambda t: t.repeat_interleave(2, 3)[..., ::2],
    "channels outermost": lambda t: t.mT.contiguous().mT,
    "misaligned": misaligned,
    "amid NaNs": _amid_nans,
}


def assert_mean(mean, v):
    v = v.cpu().double() if v.shape[2] else torch.zeros(mean.shape)[:, :, None]
    info = torch.finfo(mean.dtype)
    allowed = info.eps * (v.mean(2).abs() + info.tiny) + 2e-6 * v.abs().mean(2)
    assert mean.shape == allowed.shape
    assert ((mean.cpu() - v.mean(2)).abs() <= allowed).all()


def packed_mask(tensors, query_starts, key_starts, causal):
    mask = torch.zeros(tensors[0].shape[2], tensors[1].shape[2], dtype=torch.bool)
    spans = (itertools.pairwise(edges.tolist()) for edges in (query_starts, key_starts))
    for queries, keys in zip(*spans, strict=True):
        block = mask[slice(*queries), slice(*keys)].fill_(True)
        if causal is not None:
            block.copy_(block.tril(0 if causal == "top-left" else block.shape[1] - block.shape[0]))
    return mask.to(query_starts.device)


def rotated(x, cos, sin, pairing):
    if pairing == "halves":
        partner = torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    else:
        partner = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos[:, None] + partner * sin[:, None]
