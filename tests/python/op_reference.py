"""The operations in plain PyTorch on the CPU, and tools to compare against them."""

import torch
from torch.nn.functional import pad

FP8 = torch.float8_e4m3fn
FNUZ = torch.float8_e4m3fnuz
FLOATS = [torch.float16, torch.bfloat16, torch.float32]
MAX_CODE = {torch.int8: 127.0, FP8: 448.0, FNUZ: 240.0}
POISON = 0x5A


def encode(quotient, dtype, truncate=False):
    if dtype == torch.int8:
        return (quotient.trunc() if truncate else quotient.round()).clamp(-128, 127).to(dtype)
    return quotient.clamp(-MAX_CODE[dtype], MAX_CODE[dtype]).to(dtype)


def scale_of(amax, dtype, max_code=None):
    scale = amax / torch.full_like(amax, max_code or MAX_CODE[dtype])
    return torch.where(scale == 0, 1.0, scale)


def per_token(x, dtype=torch.int8, smoothing=None, truncate=False, max_code=None):
    h = x.cpu().float() if smoothing is None else x.cpu().float() * smoothing.cpu()
    scale = scale_of(h.abs().amax(-1, keepdim=True), dtype, max_code)
    return encode(h / scale, dtype, truncate), scale


def asymmetric(x):
    x = x.cpu().float()
    low, high = x.aminmax(dim=-1, keepdim=True)
    is_constant = low == high
    low, high = (
        low.where(~is_constant, low.clamp(max=0)),
        high.where(~is_constant, high.clamp(min=0)),
    )
    scale = (high - low) / torch.full_like(low, 255)
    zero = (-128 - low / scale).round().where(scale != 0, 0)
    scale = scale.where(scale != 0, 1)
    return encode((x * (1 / scale)).round() + zero, torch.int8), scale, zero.int()


def static(x, scale, dtype, zero_point=None):
    x, scale = x.cpu().float(), scale.cpu()
    if zero_point is not None:
        return encode((x * (1 / scale)).round() + zero_point.cpu(), dtype)
    return encode(
        x / scale.expand(x.shape).contiguous() if dtype == torch.int8 else x * (1 / scale), dtype
    )


def per_group(x, dtype, power_of_two=False):
    codes, scales = [], []
    for group in x.cpu().float().split(128, -1):
        scale = scale_of(group.abs().amax(-1, keepdim=True).clamp(min=1e-10), dtype)
        if power_of_two:
            scale = scale.double().log2().ceil().exp2().float()
        codes.append(encode(group / scale, dtype))
        scales.append(scale)
    return torch.cat(codes, -1), torch.cat(scales, -1)


def per_block(weight, dtype):
    weight = weight.cpu().float()
    padded = pad(weight.abs(), (0, -weight.shape[1] % 128, 0, -len(weight) % 128))
    scales = scale_of(padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).amax((1, 3)), dtype)
    return encode(weight / spread(scales, weight.shape), dtype), scales


def per_tensor(weight, dtype):
    codes, scale = per_token(pad(weight.flatten(), (0, 1)), dtype)
    return codes[:-1].view(weight.shape), scale


PER_GRANULARITY = {"tensor": per_tensor, "channel": per_token, "block": per_block}


def spread(scales, shape):
    """A scale for each element of a matrix."""
    rows, columns = shape
    if scales.numel() == 1:
        return scales.reshape(1, 1).expand(shape)
    if scales.shape[0] != rows:
        scales = scales.repeat_interleave(128, 0)[:rows]
    scales = scales[:, None] if scales.dim() == 1 else scales
    return scales if scales.shape[1] == 1 else scales.repeat_interleave(128, 1)[:, :columns]


def decode(codes, scales):
    return codes.double() * spread(scales, codes.shape).double()


def int8_matmul(a, a_scales, weight, weight_scales, bias, dtype, zero_points=None):
    """Exact: float64 holds every sum here, and the product inside the fma."""
    a = a.double() if zero_points is None else a.double() - zero_points.double().reshape(-1, 1)
    scaled = (a @ weight.double().T).float() * weight_scales.reshape(1, -1)
    result = a_scales.reshape(-1, 1).double() * scaled.double()
    return (result + (0.0 if bias is None else bias.double())).float().to(dtype)


def activation(values, kind):
    functions = torch.nn.functional
    return functions.silu(values) if kind == "silu" else functions.gelu(values, approximate="tanh")


def gated_sum(input, branch, gate=None):
    return (input.float() + branch.float() * (1 if gate is None else gate.float())).to(input.dtype)


def assert_same_bits(actual, expected):
    if isinstance(actual, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    wrong = actual.view(bits) != expected.view(bits).to(actual.device)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} differ, first {wrong.nonzero()[0]}"


def assert_close_product(actual, a, weight, bias=None, sum_error=2**-18):
    """Compares with `a @ weight.T + bias` in float64.

    An element may be off by its own rounding, plus `sum_error` times the largest possible sum.
    """
    exact = a.double() @ weight.double().T + (0.0 if bias is None else bias.double())
    reach = a.double().norm(dim=1, keepdim=True) * weight.double().norm(dim=1)
    info = torch.finfo(actual.dtype)
    allowed = info.eps * (exact.abs() + info.tiny) + sum_error * reach
    assert actual.shape == exact.shape
    excess = ((actual.double() - exact).abs() / allowed).nan_to_num(float("inf"))
    assert (excess <= 1).all(), f"{(excess > 1).sum()} elements are off, up to {excess.max():.3g}x"


def poisoned(shape, dtype, device):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.full((size,), POISON, dtype=torch.uint8, device=device).view(dtype).view(shape)


def is_poisoned(tensor):
    return bool((tensor.contiguous().view(torch.uint8) == POISON).all())


def activations(*shape, dtype=torch.bfloat16, device="cpu"):
    """Gaussian rows of very different sizes."""
    sizes = torch.exp(2 * torch.randn(*shape[:-1], 1)).clamp(max=100)
    return (torch.randn(*shape) * sizes).to(dtype).to(device)


def random_codes(shape, dtype, device):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    return (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(dtype)


def random_scales(*shape, device):
    return torch.rand(shape, device=device) / 64 + 1 / 512


def assert_rounded_once(found, exact, slack=2e-5):
    """Within half a step of its dtype, and `slack` for the fp32 arithmetic before that."""
    rtol = torch.finfo(found.dtype).eps / 2 + 2e-6
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=slack)


def assert_tokens(tokens, exact, dtype, code, slack=2e-5):
    """Floats of `dtype` that were rounded once, or with `code` the nearest codes to such floats."""
    values, scales = tokens
    assert (values.dtype, values.shape) == (code or dtype, exact.shape)
    if code is None:
        assert scales is None
        assert_rounded_once(values, exact, slack)
        return
    info, amax = torch.finfo(dtype), exact.abs().amax(-1, keepdim=True)
    assert scales.shape == amax.shape
    is_zero_row = (scales == 1) & (amax <= slack)
    scale_error = (scales.double() * MAX_CODE[code] - amax).abs()
    assert (is_zero_row | (scale_error <= (info.eps + 4e-6) * amax + slack)).all(), "scales are off"
    half_step = scales / 2 if code == torch.int8 else (exact.abs() / 16).maximum(scales / 1024)
    allowed = half_step.where(~is_zero_row, 0) + (info.eps + 4e-6) * exact.abs() + 2 * slack
    wrong = ~((values.double() * scales - exact).abs() <= allowed)
    assert not wrong.any(), f"{wrong.sum()} codes are off, first {wrong.nonzero()[0]}"


def sum_error_of(a):
    """For a product with `a`. Hopper's fp8 tensor cores keep about 14 bits of a sum."""
    if not a.is_cuda or a.dtype != FP8:
        return 2**-18
    # In a short row the largest term, to which the others are cut, is most of the possible sum.
    return 2**-11 if a.shape[-1] >= 64 else 2**-10


def assert_grouped_product(out, a, a_scales, weight, weight_scales, expert_ids, bias):
    """int8 exactly, and floats within the error of their sums."""
    assert out.shape == (*expert_ids.shape, weight.shape[1])
    ids = expert_ids[:, None] if expert_ids.dim() == 1 else expert_ids
    out = out.view(*ids.shape, weight.shape[1])
    is_routed = (ids >= 0) & (ids < len(weight))
    assert not out[~is_routed].any()
    values = a if a_scales is None or a.dtype == torch.int8 else decode(a, a_scales)
    for expert in ids[is_routed].unique().tolist():
        tokens, routes = (ids == expert).nonzero(as_tuple=True)
        actual, added = out[tokens, routes], None if bias is None else bias[expert]
        matrix = weight[expert], weight_scales[expert]
        if a.dtype == torch.int8:
            rows = a[tokens], a_scales.expand(len(a), 1)[tokens]
            assert_same_bits(actual, int8_matmul(*rows, *matrix, added, out.dtype))
        else:
            assert_close_product(actual, values[tokens], decode(*matrix), added, sum_error_of(a))


def assert_logit_figures(figures, reference, candidate, targets):
    p, q = (logits.cpu().double().log_softmax(-1) for logits in (reference, candidate))
    losses = [-side.gather(-1, targets.cpu().long()[..., None])[..., 0] for side in (p, q)]
    kl = torch.where(p == -torch.inf, 0, p.exp() * (p - q)).sum(-1)
    expected = *losses, kl, reference.cpu().argmax(-1), candidate.cpu().argmax(-1)
    for found, exact in zip(figures, expected, strict=True):
        torch.testing.assert_close(found.cpu(), exact, rtol=1e-6, atol=1e-12)
