"""Attention and its quantizers under compilation, in graphs, and on other streams."""

import pytest
import torch

from attention_reference import VIEWS, operands
from narrowbit import ops
from op_reference import assert_same_bits


def every_op(query, key, value, mask, starts):
    packed = (tensor[0].transpose(0, 1) for tensor in (key, key, value))
    return (
        ops.attention(query, key, value),
        *ops.attention(query, key, value, mask, causal="bottom-right", return_lse=True),
        *ops.packed_attention(*packed, starts, starts, causal="top-left", return_lse=True),
        *ops.quantize_token_groups(query, 32, pad_to=128),
        *ops.quantize_token_groups(key, 64, mean=key[:, :, 0]),
        *ops.subtract_mean(value, layout="NHD"),
        *ops.quantize_channels(value),
    )


def inputs(tokens, device):
    query, key, value = operands(tokens, tokens + 9, device, batch=2, heads=(4, 2))
    mask = torch.rand(2, 1, tokens, tokens + 9) < 0.6
    starts = torch.tensor([0, int(torch.randint(tokens, ())), tokens + 9])
    return VIEWS["NHD"](query), key, value, mask.to(device), starts.to(device)


def test_compiles_without_graph_breaks(device):
    compiled = torch.compile(every_op, fullgraph=True)
    for tokens in (1, 7, 130):
        arguments = inputs(tokens, device)
        actual, expected = compiled(*arguments), every_op(*arguments)
        assert_same_bits(actual, expected)
    assert actual[0].stride() == expected[0].stride()


def test_meta_tensors_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    arguments = inputs(7, "cpu")
    real, shapes = every_op(*arguments), every_op(*(tensor.to("meta") for tensor in arguments))
    assert [(t.shape, t.dtype) for t in shapes] == [(t.shape, t.dtype) for t in real]
    assert_same_bits(every_op(arguments[0].as_subclass(Tagged), *arguments[1:]), real)


@pytest.mark.parametrize("tokens", [5, 700])
def test_graph_replay_reads_new_inputs(gpu_backend, tokens):
    captured = inputs(tokens, gpu_backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = every_op(*captured)
    for _ in range(2):
        fresh = inputs(tokens, gpu_backend)
        for old, new in zip(captured, fresh, strict=True):
            old.copy_(new)
        graph.replay()
        assert_same_bits(outputs, every_op(*fresh))


def test_a_chain_of_calls_that_share_their_workspace(gpu_backend):
    """Each call reads what the one before it wrote, and its kernels may start early."""

    def chain(x, finish):
        for _ in range(6):
            x = ops.attention(x, x, x, causal="top-left")
            finish()
        return x

    x = operands(1500, 0, gpu_backend, size=128, heads=(8, 8))[0]
    expected = chain(x, torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(x, lambda: None)
    for _ in range(10):
        graph.replay()
        assert_same_bits(out, expected)


def test_work_is_ordered_on_the_callers_stream(gpu_backend):
    arguments = inputs(200, gpu_backend)
    expected = every_op(*arguments)
    late = [torch.zeros_like(tensor) for tensor in arguments]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        outputs = every_op(*map(torch.Tensor.copy_, late, arguments))
    torch.cuda.synchronize()
    assert_same_bits(outputs, expected)
