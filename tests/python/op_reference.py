"""The operations in plain PyTorch on the CPU, and tools to compare against them."""

import torch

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
    scale = (high - low) / torch.full_like(low, 255)
    zero = (-128 - low / scale).round()
    return encode((x * (1 / scale)).round() + zero, torch.int8), scale, zero.int()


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
    amax = [[block.abs().max() for block in band.split(128, 1)] for band in weight.split(128)]
    scales = scale_of(torch.tensor(amax), dtype)
    return encode(weight / spread(scales, weight.shape), dtype), scales


def spread(scales, shape):
    """A scale for each element of a matrix."""
    rows, columns = shape
    if scales.numel() == 1:
        return scales.reshape(1, 1).expand(shape)
    if scales.shape[0] != rows:
        scales = scales.repeat_interleave(128, 0)[:rows]
    scales = scales.reshape(rows, -1)
    return scales if scales.shape[1] == 1 else scales.repeat_interleave(128, 1)[:, :columns]


def decode(codes, scales):
    return codes.double() * spread(scales, codes.shape).double()


def int8_matmul(a, a_scales, weight, weight_scales, bias, dtype, zero_points=None):
    """Exact: float64 holds every sum here, and the product inside the fma."""
    a = a.double() if zero_points is None else a.double() - zero_points.double().reshape(-1, 1)
    scaled = (a @ weight.double().T).float() * weight_scales.reshape(1, -1)
    result = a_scales.reshape(-1, 1).double() * scaled.double()
    return (result + (0.0 if bias is None else bias.double())).float().to(dtype)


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
