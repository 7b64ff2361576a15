"""Sequences of different lengths that follow each other in one tensor."""

import itertools
import math

import pytest
import torch

import attention_reference as reference
from attention_reference import ANCHORS, gaussian, operands
from narrowbit import ops
from op_reference import assert_same_bits

# The lengths of the queries' sequences, and of the keys'.
BATCHES = {
    "one": ([150], [150]),
    "ragged": ([1, 63, 130, 17, 200, 128], [1, 63, 130, 17, 200, 128]),
    "unequal": ([5, 140, 1, 70], [200, 9, 37, 129]),
    "with empty ones": ([0, 70, 0, 0, 33, 9, 0], [0, 70, 20, 0, 0, 150, 0]),
    "many": ([3, 0, 1, 7] * 35, [2, 1, 5, 7] * 35),
}


def starts(lengths, device, first=0, dtype=torch.int32):
    return torch.tensor([first, *lengths]).cumsum(0).to(device, dtype)


def pack(tensor):
    return tensor[0].transpose(0, 1).contiguous()


def attend(tensors, query_starts, key_starts, **options):
    """Takes and gives a batch of one, as the reference does."""
    out, lse = ops.packed_attention(
        *map(pack, tensors), query_starts, key_starts, return_lse=True, **options
    )
    assert out.is_contiguous()
    return out.transpose(0, 1)[None], lse[None]


def check(tensors, *edges, causal=None):
    mask, probe = reference.packed_mask(tensors, *edges, causal), reference.counting(*tensors)
    reference.assert_counts(attend(probe, *edges, causal=causal), *probe, mask)
    result = attend(tensors, *edges, causal=causal)
    reference.assert_attends(result, *tensors, mask)
    return result


@pytest.mark.parametrize("causal", ANCHORS)
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.int32), (128, torch.int64)], ids=str)
def test_each_sequence_attends_to_itself(backend, causal, size, dtype):
    for lengths in BATCHES.values():
        tensors = operands(*map(sum, lengths), backend, size=size, heads=(2, 1))
        check(tensors, *(starts(each, backend, dtype=dtype) for each in lengths), causal=causal)


def test_odd_head_sizes_and_a_scale(backend):
    lengths = BATCHES["unequal"]
    edges = [starts(each, backend) for each in lengths]
    for size, value_size in ((20, 72), (256, 160)):
        shape = {"size": size, "value_size": value_size, "heads": (6, 2)}
        tensors = operands(*map(sum, lengths), backend, dtype=torch.float16, **shape)
        result = attend(tensors, *edges, scale=-0.03, smooth_keys=False)
        reference.assert_attends(
            result, *tensors, reference.packed_mask(tensors, *edges, None), scale=-0.03
        )


def test_each_sequence_has_its_own_mean_and_scales(backend):
    lengths = [70, 9, 130, 41]
    query, key, value = operands(250, 250, backend, dtype=torch.float32)
    owner = torch.arange(4).repeat_interleave(torch.tensor(lengths)).to(backend)
    key += 50 * gaussian(4, 64, device=backend)[owner]
    value *= 1e4 ** owner[:, None]
    edges = starts(lengths, backend)
    check((query, key, value), edges, edges)


@pytest.mark.parametrize("garbage", [1e30, math.nan])
def test_other_sequences_and_unused_tokens_may_hold_anything(backend, garbage):
    tensors = operands(300, 300, backend)
    edges = starts([70, 100, 41], backend, first=13)
    out, lse = check(tensors, edges, edges)
    for tensor in tensors:
        tensor[:, :, :83] = tensor[:, :, 183:] = garbage
    dirty_out, dirty_lse = attend(tensors, edges, edges)
    for kept in (slice(13), slice(83, 183), slice(224, None)):
        assert_same_bits(dirty_out[:, :, kept], out[:, :, kept])
    assert_same_bits(dirty_lse[:, :, 83:183], lse[:, :, 83:183])


def test_queries_outside_every_sequence_see_no_key(backend):
    tensors = operands(600, 100, backend)
    check(tensors, starts([20, 30], backend, first=270), starts([50, 9], backend, first=1))
    check(tensors, starts([], backend), starts([], backend))


@pytest.mark.parametrize(
    "bad", [[0, 60, 40, 100], [-1, 40, 60, 100], [0, 40, 60, 101], [2**40] * 4]
)
def test_bad_starts(backend, bad):
    tensors = operands(100, 100, backend)
    good = starts([40, 20, 40], backend, dtype=torch.int64)
    for edges in itertools.permutations([good, torch.tensor(bad, device=backend)]):
        if backend == "cpu":
            with pytest.raises(ValueError, match="starts"):
                attend(tensors, *edges)
        else:
            assert all(result.isnan().all() for result in attend(tensors, *edges))
