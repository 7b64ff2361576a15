"""Offsets past 2^31 elements: a few elements far apart, and on a GPU tensors that large."""

import pytest
import torch

import attention_reference
import four_bit_reference
from narrowbit import ops
from narrowbit.compat import aiter, bitsandbytes
from narrowbit.ops import _four_bit_linear
from op_cases import OPERATIONS, draw_case, failures_gathered
from op_cases.layouts import far_layouts
from op_reference import FP8, assert_logit_figures, assert_rounded_once, assert_same_bits

pytestmark = pytest.mark.usefixtures("fp32_sums")
ROWS, COLUMNS = 131072, 17920
TAIL = 256  # the last rows, in whole blocks


@pytest.fixture
def roomy_backend(backend, request):
    return request.getfixturevalue("roomy_cuda") if backend == "cuda" else backend


def test_each_stride_of_each_operand_may_be_huge(roomy_backend):
    with failures_gathered() as attempt:
        for name in OPERATIONS:
            for seed in range(500, 503 if name.startswith("ops.") else 501):
                case = draw_case(name, seed, roomy_backend, tokens=3)
                for field, operand in case.operands.items():
                    for far in far_layouts(operand):
                        tensors = case.tensors() | {field: far}
                        with attempt(case, tensors):
                            case.check(case.call(**tensors))
                        del tensors, far


def small_integers(*shape, device, dtype=torch.bfloat16):
    """Their sums are exact in any order, so the choice of kernel changes no bit."""
    return torch.empty(shape, dtype=dtype, device=device).random_(-3, 4)


def weight_for(x, outputs, inputs, code):
    codes = small_integers(outputs, inputs, device=x.device).to(code)
    return codes, torch.full((outputs, 1), 0.25, device=x.device)


def four_bit_weight_for(x, outputs, inputs):
    options = {"exact_scales": True, "exact_codes": True}
    return four_bit_reference.random_weight("nf4", (outputs, inputs), 64, x.device, **options)


def experts_for(x, outputs, inputs):
    ids = torch.arange(len(x), device=x.device) % 2
    return *(
        part.view(2, outputs, -1) for part in weight_for(x, 2 * outputs, inputs, torch.int8)
    ), ids


def ones(x, *shape):
    return torch.ones(shape, device=x.device)


def as_tokens(x):
    return x.view(len(x), -1, 1, 128)


def rotated(x):
    heads, out = as_tokens(x), torch.empty_like(as_tokens(x))
    table = small_integers(1, 1, 128, device=x.device)
    parts = {"out": (out[:, :128], out[:, 128:], None), "pairing": "halves"}
    ops.rotate_heads(heads[:, :128], heads[:, 128:], None, table, table, **parts)
    return out


def smoothed_for_experts(x):
    codes, scales = torch.empty_like(x, dtype=torch.int8), ones(x, len(x), 1)
    ids = torch.arange(len(x), device=x.device)[:, None] % 2
    aiter.moe_smoothquant_fwd(codes, x, ones(x, 2, COLUMNS), ids, scales)
    return codes, scales


def decoded_from_one_key(x):
    cache = as_tokens(x)[:, :4]
    return ops.decode_attention(as_tokens(x)[:, 4:8, 0], cache, cache, ones(x, 1).long()).values


# Each works row by row on `x`. "wide" products read 2^31 elements, and "long" ones write them.
ROW_BY_ROW = {
    "int8": ops.quantize_per_token,
    "fp8": lambda x: ops.quantize_per_token(x, FP8),
    "asymmetric": ops.quantize_per_token_asymmetric,
    "static": lambda x: ops.quantize_static(x, ones(x, 1) / 8),
    "groups": ops.quantize_per_group,
    "blocks": lambda x: ops.quantize_weight(x, FP8, "block"),
    "tensor": lambda x: ops.quantize_weight(x, FP8, "tensor"),
    "topk": lambda x: ops.quantize_topk(
        x[:, : COLUMNS // 2], ones(x, 2, COLUMNS // 2), ones(x, len(x), 2).int()
    ),
    "experts' smoothing": smoothed_for_experts,
    "dequantize": lambda x: ops.dequantize(*ops.quantize_per_group(x), x.dtype),
    "row sums": lambda x: ops.row_sums(x.to(torch.int8)),
    "add_gated": lambda x: ops.add_gated(x, x),
    "normalize": lambda x: ops.normalize(x, "rms", 1e-6, branch=x, quantize=FP8)[1],
    "activate": lambda x: ops.activate(x, "silu", times=x).values,
    "rotate_heads": rotated,
    "decode_attention": decoded_from_one_key,
}
PRODUCTS = {
    "wide int8": lambda x: ops.linear(x, *weight_for(x, 256, COLUMNS, torch.int8)),
    "wide weight-only": lambda x: ops.linear(
        x, *weight_for(x, 64, COLUMNS, FP8), activations="float"
    ),
    "wide 4-bit": lambda x: ops.linear_4bit(x, four_bit_weight_for(x, 64, COLUMNS)),
    "wide experts": lambda x: ops.grouped_matmul(
        *ops.quantize_per_token(x), *experts_for(x, 64, COLUMNS)
    ),
    "long int8": lambda x: ops.linear(x[:, :128], *weight_for(x, COLUMNS, 128, torch.int8)),
    "long fp8": lambda x: ops.scaled_matmul(
        x[:, :128].to(FP8), ones(x, 1), *weight_for(x, COLUMNS, 128, FP8)
    ),
    "long weight-only": lambda x: ops.linear(
        x[:, :128], *weight_for(x, COLUMNS, 128, torch.int8), activations="float"
    ),
    "long with a residual": lambda x: ops.scaled_matmul(
        *ops.quantize_per_token(x[:, :128]), *weight_for(x, COLUMNS, 128, torch.int8), residual=x
    ),
    "long and gated": lambda x: ops.gated_matmul(
        *ops.quantize_per_token(x[:, :128]),
        *weight_for(x, 2 * COLUMNS, 128, torch.int8),
        quantize=FP8,
    ),
    "long 4-bit": lambda x: ops.linear_4bit(x[:, :128], four_bit_weight_for(x, COLUMNS, 128)),
    "long experts": lambda x: ops.grouped_matmul(x[:, :128], None, *experts_for(x, COLUMNS, 128)),
    "8-bit weight": lambda x: (
        ops.linear(small_integers(3, COLUMNS, device=x.device), x.to(torch.int8), ones(x, 1)).T
    ),
}


def last_rows(function, x):
    torch.manual_seed(1)  # the same weights for every `x`
    results = function(x)
    parts = results if isinstance(results, tuple) else (results,)
    return [part[-max(len(part) * TAIL // len(x), 1) :].clone() for part in parts]


def check_the_last_rows(functions, device):
    x, wrong = small_integers(ROWS, COLUMNS, device=device), {}
    for name, function in functions.items():
        try:
            assert_same_bits(tuple(last_rows(function, x)), last_rows(function, x[-TAIL:].clone()))
        except (AssertionError, ValueError) as error:
            wrong[name] = str(error)
    assert not wrong


def test_the_last_rows_of_a_huge_batch(roomy_cuda):
    check_the_last_rows(ROW_BY_ROW, roomy_cuda)


def test_the_last_rows_of_a_huge_product(roomy_cuda, gpu_backend, monkeypatch):
    monkeypatch.setattr(_four_bit_linear, "_FEW_ROWS", 2**31)  # our kernels, not PyTorch's
    check_the_last_rows(PRODUCTS, gpu_backend)


def test_reductions_reach_the_last_row_of_a_huge_batch(roomy_cuda):
    x = torch.zeros(ROWS, COLUMNS, dtype=torch.bfloat16, device=roomy_cuda)
    last = x[-1].copy_(small_integers(COLUMNS, device=roomy_cuda)).double()
    assert_same_bits(ops.column_amax(x), last.abs().float())
    assert ops.squared_error(x[:1].expand_as(x), x).tolist() == [last.square().sum().item()] * 2
    assert ops.quantize_weight(x, FP8, "tensor")[1].item() == pytest.approx(3 / 448)
    logits = x, x[:1].expand_as(x), torch.arange(ROWS, device=roomy_cuda) % COLUMNS
    figures = [part[-1:] for part in ops.compare_logits(*logits)]
    assert_logit_figures(figures, *(part[-1:] for part in logits))


def test_the_end_of_a_huge_cache(roomy_cuda):
    """One head's tokens alone span more than 2^31 elements."""
    capacity = 2**24 + 64
    cache = torch.zeros(2, 1, 1, capacity, 128, dtype=torch.bfloat16, device=roomy_cuda)
    query, key, value = torch.randn(3, 1, 1, 40, 128, device=roomy_cuda).bfloat16()
    start = torch.tensor([capacity - 40], device=roomy_cuda)
    out = torch.empty_like(query), *cache
    ops.rotate_heads(query, key, value, None, None, out=out, pairing="halves", start=start)
    assert_same_bits(cache[..., -40:, :], torch.stack([key, value]))
    found = ops.decode_attention(query[:, :, 0], *cache, start + 40, window=40).values
    assert_rounded_once(found, attention_reference.exact(query[:, :, :1], key, value)[0].flatten(1))


def test_the_last_block_of_2_to_the_31_values_in_nf4(roomy_cuda):
    x = torch.empty(128, 4096, 4096, dtype=torch.bfloat16, device=roomy_cuda).normal_()
    expected = four_bit_reference.quantize(x[-1, -1, -64:], "nf4")
    codes, state = bitsandbytes.quantize_nf4(x)
    assert_same_bits((codes[-32:], state.absmax[-1:]), (expected.codes, expected.scales))
    restored = bitsandbytes.dequantize_nf4(codes, state)
    assert_same_bits(restored[-1, -1, -64:], four_bit_reference.dequantize(expected).bfloat16())


def test_the_last_rows_of_a_4_bit_weight_past_2_to_the_32(roomy_cuda, gpu_backend):
    """Its bytes, not only its values, number more than 2^31."""
    w = torch.empty(2**20 + 128, 4096, dtype=torch.bfloat16, device=gpu_backend)
    for format, nested in (("nf4", True), ("fp4", False), ("int4", False)):
        check_last_rows(w.normal_(), format, nested)


def check_last_rows(w, format, nested, tail=128):
    whole = ops.quantize_4bit(w, format, nested=nested)
    expected = four_bit_reference.quantize(w[-tail:], format)
    if nested:
        # The mean largest magnitude of 64 Gaussian values.
        assert whole.nested_offset.item() == pytest.approx(2.596, abs=0.003)
        expected = four_bit_reference.nest(expected, whole.nested_offset)
    for name, part in four_bit_reference.tensors_of(expected).items():
        assert_same_bits(getattr(whole, name).flatten()[-part.numel() :], part.flatten())
    values = four_bit_reference.dequantize(expected).to(w.device)
    ops.dequantize_4bit(whole, out=w)
    assert_same_bits(w[-tail:], values.to(w.dtype))
    for m in (1, 16, 32):
        x = w.new_empty(m, w.shape[1]).normal_()
        four_bit_reference.assert_close_product(ops.linear_4bit(x, whole)[:, -tail:], x, values)
