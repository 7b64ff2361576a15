"""Every operation in threads, on streams, in CUDA graphs, on a second GPU and compiled."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from op_cases import OPERATIONS, draw_case, failures_gathered
from op_cases.layouts import overwrite

pytestmark = pytest.mark.usefixtures("fp32_sums")
THREADS = 4
ROUNDS = 2


def check_all(cases, results):
    with failures_gathered() as attempt:
        for case, result in zip(cases, results, strict=True):
            with attempt(case, case.tensors()):
                case.check(result)


def call_all(cases):
    return [case.call(**case.tensors()) for case in cases]


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


def test_threads_with_streams_of_their_own(backend):
    """All threads make the same operation at about the same time, each on other operands."""
    is_gpu, start = backend == "cuda", threading.Barrier(THREADS, timeout=60)
    names = [name for name in OPERATIONS if name.startswith("ops.")]
    shares = [
        [draw_case(name, 100 + own, backend, large=is_gpu and own % 2 == 1) for name in names]
        for own in range(THREADS)
    ]

    def work(cases):
        results = []
        start.wait()
        with own_stream(backend):
            for _ in range(ROUNDS):
                if is_gpu:
                    torch.cuda._sleep(2 * 10**8)  # the kernels queue up, and then run side by side
                results += call_all(cases)
        return results

    if is_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        results = [result for own in pool.map(work, shares) for result in own]
    if is_gpu:
        torch.cuda.synchronize()
    check_all([case for cases in shares for case in cases * ROUNDS], results)


@pytest.mark.parametrize("seed", range(200, 203))
def test_a_graph_replays_on_new_inputs(gpu_backend, seed):
    """Capture fails at any wait for the host, and misses work on other streams."""
    captured, fresh = (
        [draw_case(name, seed, gpu_backend, values=values) for name in OPERATIONS]
        for values in (0, 1)
    )
    call_all(captured)  # cuBLAS cannot start up during a capture
    operands, graph = [case.tensors() for case in captured], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [case.call(**own) for case, own in zip(captured, operands, strict=True)]
    graph.replay()
    for own, case in zip(operands, fresh, strict=True):
        for name, tensor in case.tensors().items():
            overwrite(own[name], tensor)
    graph.replay()
    check_all(fresh, results)


def test_operands_on_another_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cases = [draw_case(name, 300, "cuda:1") for name in OPERATIONS]
    results = call_all(cases)
    assert torch.cuda.current_device() == 0
    leaves = torch.utils._pytree.tree_leaves(results)
    assert {leaf.device.index for leaf in leaves if isinstance(leaf, torch.Tensor)} == {1}
    check_all(cases, results)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name[-3:] not in ("nf4", "fp4")])
def test_compiles_to_one_graph_for_any_number_of_rows(device, name):
    """bitsandbytes' named forms only pass their arguments on."""
    torch.compiler.reset()
    for tokens in (1, 7, 130):
        case = draw_case(name, 400, device, tokens=tokens)
        case.check(torch.compile(case.call, fullgraph=True, backend="aot_eager")(**case.tensors()))
