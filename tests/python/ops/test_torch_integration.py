"""Compilation, autograd, graphs and streams."""

import logging

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from narrowbit import ops
from narrowbit.compat import aiter
from op_reference import FP8, activations, assert_same_bits, decode


def every_op(x, weight, table):
    int8, fp8 = ops.quantize_weight(weight), ops.quantize_weight(weight, FP8, "block")
    whole, scale = ops.quantize_weight(weight, FP8, "tensor")
    codes, scales, zeros = ops.quantize_per_token_asymmetric(x)
    ids = (x[:, :2] > 0).int()
    out, out_scales = torch.empty_like(codes), torch.empty_like(scales)
    aiter.smoothquant_fwd(out, x, table[0], out_scales)
    return (
        ops.linear(x, *int8),
        ops.linear(x, *int8, activations="float"),
        ops.linear(x, *fp8, activations="group"),
        ops.linear(x, whole, scale, activations="static", input_scale=scale),
        ops.scaled_matmul(codes, scales, *int8, zero_points=zeros),
        ops.dequantize(*ops.quantize_per_group(x)),
        ops.quantize_static(x, scale),
        ops.column_amax(x),
        *ops.quantize_topk(x, table, ids, order="slot"),
        *ops.quantize_per_token(x, FP8, smoothing=table[1]),
        *aiter.pertoken_quant(x, x_scale=table[1]),
        out,
        out_scales,
    )


def inputs(rows, device):
    weight, table = torch.randn(136, 384, device=device), torch.randn(2, 384, device=device)
    return activations(rows, 384, device=device), weight, table


def test_compiles_without_graph_breaks(device):
    compiled = torch.compile(every_op, fullgraph=True)
    for rows in (1, 7, 130):
        arguments = inputs(rows, device)
        assert_same_bits(compiled(*arguments), every_op(*arguments))


def test_schemas_and_fake_kernels(device):
    x, weight, table = inputs(5, device)
    codes, scales = ops.quantize_weight(weight)
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    out = x.new_empty(5, 136)
    torch.library.opcheck(
        torch.ops.narrowbit.linear, (x, codes, scales, None, 1, None, out), test_utils=checks
    )
    layer = (x.requires_grad_(), codes, scales, None, 1, None)
    torch.library.opcheck(torch.ops.narrowbit.differentiable_linear, layer)
    arguments = (weight, codes, scales, table[0], None, None, None, 1, None, False)
    torch.library.opcheck(torch.ops.narrowbit.quantize_rows, arguments, test_utils=checks)


@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_calls_write_into_views_at_dynamic_offsets(device, dynamic):
    def fill(x, table, ids, codes, scales):
        m = len(x)
        aiter.smoothquant_fwd(codes[1, -m:, 4:68], x, table[0], scales[1, :m])
        swapped = codes[2:4, :m, :64].transpose(0, 1)
        expanded = x[:, None].expand(-1, 2, -1)
        aiter.smooth_per_token_scaled_quant(swapped, expanded, scales[2, : 2 * m], table, ids)
        ops.column_amax(x[:, :3], scales[3, m : m + 3])

    torch.compiler.reset()
    compiled = torch.compile(fill, fullgraph=True, dynamic=dynamic)
    for m in (7, 5):
        ids = torch.randint(-1, 2, (m, 2), device=device)
        given = activations(m, 64, device=device), torch.randn(2, 64, device=device), ids
        expected = (
            ids.new_ones(4, m + 1, 72, dtype=torch.int8),
            torch.zeros(4, 2 * m, device=device),
        )
        actual = tuple(tensor.clone() for tensor in expected)
        fill(*given, *expected)
        compiled(*given, *actual)
        assert_same_bits(actual, expected)


def test_autograd_notices_an_overwritten_output():
    out = ops.quantize_per_token(torch.randn(2, 8))
    loss = (out[1] * torch.ones(1, requires_grad=True)).sum()
    ops.quantize_per_token(torch.randn(2, 8), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_exported_graph_keeps_its_gradient():
    weight = ops.quantize_weight(torch.randn(8, 16))

    class Layer(torch.nn.Module):
        def forward(self, x):
            return ops.linear(x, *weight)

    exported = torch.export.export(Layer(), (torch.randn(2, 16),)).module()
    x = torch.randn(2, 16, requires_grad=True)
    exported(x).sum().backward()
    torch.testing.assert_close(x.grad, decode(*weight).sum(0).float().expand(2, -1))


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_is_refused():
    weight, x = ops.quantize_weight(torch.randn(8, 16)), torch.randn(2, 16)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.linear(x, *weight), (x,), (x,))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracing_real_tensors_records_the_op(pre_dispatch):
    weight = ops.quantize_weight(torch.randn(8, 16))
    traced = make_fx(lambda x: ops.linear(x, *weight), pre_dispatch=pre_dispatch)(
        torch.randn(2, 16)
    )
    x = torch.randn(2, 16)
    assert torch.equal(traced(x), ops.linear(x, *weight))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
def test_jit_trace_is_refused():
    weight = ops.quantize_weight(torch.randn(8, 16))
    with pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(lambda x: ops.linear(x, *weight), torch.randn(2, 16))


def test_meta_tensors_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    x, weight, table = inputs(3, "cpu")
    real = every_op(x, weight, table)
    shapes = every_op(x.to("meta"), weight.to("meta"), table.to("meta"))
    assert [(t.shape, t.dtype) for t in shapes] == [(t.shape, t.dtype) for t in real]
    assert_same_bits(every_op(x.as_subclass(Tagged), weight, table), real)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_input_and_bias(device, compiled):
    weight = ops.quantize_weight(torch.randn(8, 16, device=device))
    x = torch.randn(2, 3, 16, device=device, requires_grad=True)
    bias = torch.randn(8, device=device, requires_grad=True)
    linear = (
        torch.compile(ops.linear, fullgraph=True, backend="aot_eager") if compiled else ops.linear
    )
    grad = torch.randn(2, 3, 8, device=device)
    linear(x, *weight, bias).backward(grad)
    torch.testing.assert_close(x.grad, grad @ decode(*weight).float())
    torch.testing.assert_close(bias.grad, grad.sum((0, 1)))


def test_debug_log_names_the_kernel(device, caplog):
    x, weight = (
        torch.randn(2, 16, device=device),
        ops.quantize_weight(torch.randn(8, 16, device=device)),
    )
    with caplog.at_level(logging.DEBUG, "narrowbit"):
        ops.linear(x, *weight)
    assert "int8" in ops.linear_kernel(x, *weight)
    assert caplog.messages == [f"linear [2, 16] x [8, 16]: {ops.linear_kernel(x, *weight)}"]


@pytest.mark.parametrize("rows", [1, 130, 5000])
def test_graph_replay_reads_new_inputs(cuda, rows):
    captured, fresh = inputs(rows, cuda), inputs(rows, cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = every_op(*captured)
    for old, new in zip(captured, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    assert_same_bits(outputs, every_op(*fresh))


def test_compiled_into_cuda_graphs(cuda):
    weight = ops.quantize_weight(torch.randn(256, 256, device=cuda))

    def layers(x):
        return ops.linear(ops.linear(x, *weight).relu(), *weight)

    compiled = torch.compile(layers, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warm-up, recording, then replays
        x = activations(3, 256, device=cuda)
        assert_same_bits(compiled(x), layers(x))


def test_work_is_ordered_on_the_callers_stream(cuda):
    x, weight, table = inputs(40, cuda)
    expected = every_op(x, weight, table)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        outputs = every_op(late.copy_(x), weight, table)
    torch.cuda.synchronize()
    assert_same_bits(outputs, expected)


@pytest.mark.parametrize("rows", [1, 16, 128, 1024])
def test_a_chain_of_overlapping_kernels_equals_the_cpu(cuda, rows):
    """Each layer reads what the kernel just before it wrote: first its input, then its weight."""

    def chain(x, weight):
        for _ in range(6):
            x = ops.linear(x, *ops.quantize_per_token(weight))
            x = ops.linear(ops.linear(x, *fixed[x.device.type]), *fixed[x.device.type])
        return x

    x, weight = torch.randn(rows, 2048).bfloat16(), torch.randn(2048, 2048) / 45
    fixed = {device: ops.quantize_weight(weight.T.to(device)) for device in ("cpu", cuda)}
    arguments = x.to(cuda), weight.to(cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(*arguments)
    expected = chain(x, weight)
    for _ in range(20):
        graph.replay()
        assert_same_bits(out, expected)
