"""The 4-bit operations under compilation, autograd, graphs and streams."""

import dataclasses
import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import four_bit_reference as reference
from four_bit_reference import assert_close_product, random_weight, tensors_of
from narrowbit import ops
from op_reference import FLOATS, activations, assert_same_bits


def every_op(x, w, bias):
    nested = ops.quantize_4bit(w, "nf4", nested=True)
    plain = ops.quantize_4bit(w, "fp4", block_size=32)
    int4 = ops.quantize_4bit(w, "int4", block_size=128)
    shifted = dataclasses.replace(int4, zero_points=int4.codes.view(-1)[:51].view(17, 3))
    return (
        *(ops.linear_4bit(x, weight, bias) for weight in (nested, plain, int4, shifted)),
        ops.dequantize_4bit(ops.quantize_4bit(x, "nf4", nested=True), x.dtype),
        ops.dequantize_4bit(shifted, x.dtype, out=torch.empty_like(w)),
        ops.table_4bit("fp4", x.device),
        nested.codes,
        nested.scales,
        nested.nested_table,
        nested.nested_offset,
    )


def inputs(rows, device):
    w, bias = torch.randn(136, 384, device=device), torch.randn(136, device=device)
    return activations(rows, 384, device=device), w.bfloat16(), bias.bfloat16()


def test_compiles_without_graph_breaks(device):
    compiled = torch.compile(every_op, fullgraph=True)
    for rows in (1, 7, 130):
        arguments = inputs(rows, device)
        assert_same_bits(compiled(*arguments), every_op(*arguments))


def test_compiled_dequantize_writes_into_a_view_at_a_dynamic_offset(device):
    def fill(x, out):
        ops.dequantize_4bit(ops.quantize_4bit(x, "nf4"), out=out[len(x) : 2 * len(x)])

    compiled = torch.compile(fill, fullgraph=True, dynamic=True)
    for rows in (7, 5):
        x = torch.randn(rows, 64, device=device)
        actual, expected = x.new_zeros(3 * rows, 64), x.new_zeros(3 * rows, 64)
        compiled(x, actual)
        fill(x, expected)
        assert_same_bits(actual, expected)


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "narrowbit":
            self.calls.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def test_schemas_and_fake_kernels(device):
    with Recorder() as recorder:
        every_op(*inputs(5, device))
    assert len(recorder.calls) >= 4
    for op, arguments in recorder.calls.items():
        if op._schema.returns:
            torch.library.opcheck(op, (arguments[0].clone().requires_grad_(), *arguments[1:]))
        else:
            checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
            torch.library.opcheck(op, arguments, test_utils=checks)


def test_meta_tensors_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    arguments = inputs(3, "cpu")
    real = every_op(*arguments)
    shapes = every_op(*(tensor.to("meta") for tensor in arguments))
    assert [(t.shape, t.dtype) for t in shapes] == [(t.shape, t.dtype) for t in real]
    assert_same_bits(every_op(*(tensor.as_subclass(Tagged) for tensor in arguments)), real)


@pytest.mark.parametrize("kind", ["nf4-nested", "fp4", "int4-bf16-zeros"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_reach_input_and_bias(device, kind, dtype):
    weight = random_weight(kind, (24, 128), 64, device)
    x = torch.randn(2, 3, 128, dtype=dtype, device=device, requires_grad=True)
    bias = torch.randn(24, dtype=dtype, device=device, requires_grad=True)
    grad = torch.randn(2, 3, 24, dtype=dtype, device=device)
    ops.linear_4bit(x, weight, bias).backward(grad)
    assert_close_product(x.grad, grad, reference.dequantize(weight).T)
    torch.testing.assert_close(bias.grad, grad.sum((0, 1)))


def test_compiled_and_exported_graphs_keep_the_gradient(device):
    weight = random_weight("nf4-nested", (24, 128), 64, device)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return ops.linear_4bit(x, weight)

    x, grad = torch.randn(2, 128, device=device), torch.randn(2, 24, device=device)
    compiled = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    for layer in (compiled, torch.export.export(Layer(), (x,)).module()):
        [actual] = torch.autograd.grad(layer(x.requires_grad_()), x, grad)
        assert_close_product(actual, grad, reference.dequantize(weight).T)


@pytest.mark.parametrize("rows", [2, 2000])
def test_backward_keeps_only_the_stored_weight(device, rows):
    weight, kept = random_weight("nf4-nested", (24, 128), 64, device), []
    x = torch.randn(rows, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        ops.linear_4bit(x, weight)
    assert {t.data_ptr() for t in kept} == {t.data_ptr() for t in tensors_of(weight).values()}


def test_autograd_notices_an_overwritten_output():
    out = torch.zeros(64)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    ops.dequantize_4bit(ops.quantize_4bit(torch.randn(64), "nf4"), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_is_refused():
    weight, x = random_weight("nf4", (8, 64), 64, "cpu"), torch.randn(2, 64)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.linear_4bit(x, weight), (x,), (x,))


@pytest.mark.parametrize("rows", [2, 2000])
def test_autocast_leaves_the_dtype_alone_at_any_row_count(device, rows):
    weight = random_weight("nf4", (24, 128), 64, device)
    x = activations(rows, 128, dtype=torch.float16, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = ops.linear_4bit(x, weight)
    assert_same_bits(actual, ops.linear_4bit(x, weight))


def test_debug_log_names_the_kernel(device, caplog):
    weight, x = random_weight("nf4", (8, 64), 64, device), activations(2, 64, device=device)
    with caplog.at_level(logging.DEBUG, "narrowbit"):
        ops.linear_4bit(x, weight)
    [message] = caplog.messages
    assert message.endswith(f"[2, 64] x [8, 64]: {ops.linear_4bit_kernel(x, weight)}")


def test_the_number_of_cpu_threads_changes_no_bit():
    x, w, threads = activations(3, 2048), torch.randn(1031, 2048), torch.get_num_threads()

    def results(count):
        torch.set_num_threads(count)
        weight = ops.quantize_4bit(w, "nf4", nested=True)
        products = (ops.linear_4bit(rows, weight) for rows in (x[0], x, x.repeat(20, 1)))
        return *tensors_of(weight).values(), ops.dequantize_4bit(weight), *products

    try:
        assert_same_bits(results(3), results(1))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("rows", [1, 32, 130, 5000])
def test_graph_replay_reads_new_inputs(cuda, rows):
    captured, fresh = inputs(rows, cuda), inputs(rows, cuda)
    every_op(*captured)  # cuBLAS cannot start up during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = every_op(*captured)
    graph.replay()
    for old, new in zip(captured, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    assert_same_bits(outputs, every_op(*fresh))


@pytest.mark.parametrize("rows", [1, 40, 2000])
def test_work_is_queued_on_the_callers_stream_without_waiting(cuda, rows):
    x, w, bias = inputs(rows, cuda)
    late_x, late_w = torch.zeros_like(x), torch.zeros_like(w)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = tuple(tensor.cpu() for tensor in every_op(x, w, bias))
        torch.cuda._sleep(10**9)
        outputs = every_op(late_x.copy_(x), late_w.copy_(w), bias)
        assert not stream.query()
    torch.cuda.synchronize()
    assert_same_bits(outputs, expected)


@pytest.mark.parametrize("format", ["nf4", "int4"])
@pytest.mark.parametrize("rows", [1, 16, 32, 128])
def test_a_chain_of_overlapping_kernels_equals_one_at_a_time(cuda, format, rows):
    """Each layer reads what the kernel just before it wrote: first its weight, then its input."""

    def chain(pause):
        y = x
        for w in weights:
            weight = ops.quantize_4bit(w, format, nested=format == "nf4")
            for _ in range(2):
                pause()
                y = ops.linear_4bit(y, weight)
        return y

    x = torch.randn(rows, 2048, device=cuda).bfloat16()
    weights = (torch.randn(4, 2048, 2048, device=cuda) / 45).bfloat16().unbind()
    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert_same_bits(out, expected)
