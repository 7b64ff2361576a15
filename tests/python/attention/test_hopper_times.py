"""The choice between the kernels, against times that were measured on an H100 in bf16."""

import pytest
import torch

from narrowbit._attention import hopper_times, profitable


def takes_8_bits(heads, queries, keys, size, is_causal=False, itemsize=2):
    call = hopper_times.Call(heads, queries, keys, size, 2 * heads * keys * size, is_causal)
    return hopper_times.ours(call, 132) < hopper_times.pytorchs(call, itemsize, 132)


@pytest.mark.parametrize(
    "call",
    [
        (24, 4608, 4608, 128),
        (64, 16384, 16384, 128),
        (64, 16384, 16384, 128, True),
        (12, 32760, 32760, 128),
        (60, 17776, 17776, 64),
        (16, 8192, 8192, 256),
        (24, 16384, 2048, 128),
        (16, 1024, 1024, 64, False, 4),
    ],
)
def test_calls_that_are_a_fifth_faster_take_8_bits(call):
    assert takes_8_bits(*call)


@pytest.mark.parametrize(
    "call",
    [
        (128, 1024, 1024, 128),
        (4, 4096, 4096, 64),
        (4, 4096, 4096, 128),
        (4, 4096, 4096, 64, True),
        (16, 2048, 2048, 128),
        (64, 2048, 2048, 64, True),
        (64, 2048, 2048, 256, True),
        (24, 1024, 16384, 128),
        (5, 6661, 987, 64, True),
    ],
)
def test_calls_that_are_a_tenth_slower_do_not(call):
    assert not takes_8_bits(*call)


@pytest.mark.parametrize(
    ("head_size", "mask_has_runs", "takes_it"),
    [(64, False, False), (128, False, False), (128, True, True), (256, False, True)],
)
def test_a_mask_that_may_be_scattered_is_left_to_pytorch(cuda, head_size, mask_has_runs, takes_it):
    if profitable.gpu_path(0) != "sm90":
        pytest.skip("needs Hopper")
    tokens = torch.empty(1, 16, 8192, head_size, dtype=torch.bfloat16, device=cuda)
    mask = torch.ones(1, 8192, dtype=torch.bool, device=cuda)
    arguments = tokens, tokens, tokens, mask, tokens.dtype, False
    assert profitable.is_faster(*arguments, mask_has_runs=mask_has_runs) == takes_it
