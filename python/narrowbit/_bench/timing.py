"""Median times in microseconds, on inputs that no cache holds."""

import statistics
import time
from collections.abc import Callable

import torch

# Four times an H100's L2, and more than most processors' L3.
_CACHE_BYTES = 200 * 2**20
# An H100 needs some 0.1 s of load to settle at its power limit; shorter runs vary by 15%.
_SECONDS = 0.4
_REPLAYS = 15


def copies_to_rotate(bytes_per_call: int) -> int:
    """How many sets of inputs to go through, so that each has left the cache by its next turn."""
    return min(max(-(-_CACHE_BYTES // bytes_per_call), 4), 128)


def time_calls(call: Callable[[int], object], copies: int, device: torch.device) -> float:
    """Times `call(i)` for each i below `copies` in turn."""
    if device.type == "cuda":
        return _time_graph(call, copies, device)
    return time_eagerly(call, copies, device)


def time_eagerly(call: Callable[[int], object], copies: int, device: torch.device) -> float:
    """`time_calls` without a CUDA graph, so on a GPU it counts the launches too."""

    def finish(index: int) -> None:
        call(index)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    finish(0)
    times: list[float] = []
    while len(times) < 5 or sum(times) < _SECONDS:
        start = time.perf_counter()
        finish((len(times) + 1) % copies)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def _time_graph(call: Callable[[int], object], copies: int, device: torch.device) -> float:
    with torch.cuda.device(device):
        call(0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            # Held results keep each call from writing to the last one's cached memory.
            results = [call(index) for index in range(copies)]
        evictor = torch.zeros(_CACHE_BYTES // 4, device=device)
        times: list[float] = []
        deadline = time.perf_counter() + _SECONDS
        while not times or time.perf_counter() < deadline:
            times += _replay_milliseconds(graph, evictor)
    del results
    return 1e3 * statistics.median(times) / copies


def _replay_milliseconds(graph: torch.cuda.CUDAGraph, evictor: torch.Tensor) -> list[float]:
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    for start, end in marks:
        evictor.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in marks]


def time_host(call: Callable[[], object], device: torch.device) -> float:
    """What a call costs the thread that makes it, in batches too short to fill CUDA's queue."""
    batch, times = 200, []
    for _ in range(25):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(batch):
            call()
        times.append((time.perf_counter() - start) / batch)
    return 1e6 * statistics.median(times)


def copy_bandwidth(device: torch.device) -> float:
    """GB/s, read and written, of a 256 MiB copy."""
    size = 256 * 2**20
    sources = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    targets = torch.zeros_like(sources)
    return 2 * size / time_calls(lambda i: targets[i].copy_(sources[i]), 2, device) / 1e3
