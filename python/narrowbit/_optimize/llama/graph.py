"""Runs one function again and again: on a GPU, by replaying a CUDA graph of it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

Result = TypeVar("Result")

# PyTorch allows one capture in a process, and no random numbers from any thread during it.
CAPTURING = threading.RLock()


class Replayer(Generic[Result]):
    """The function must take its inputs from fixed tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: torch.cuda.Stream | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output: Result | None = None

    def forget(self) -> None:
        """The old graph stays, as its memory is reused only if the next one takes it over."""
        self._output = None

    def run(self, function: Callable[[], Result]) -> Result:
        """The result is valid until the next call."""
        if self.device.type != "cuda":
            return function()
        with torch.cuda.device(self.device):
            if self._graph is not None and self._output is not None:
                self._graph.replay()
                return self._output
            result = function()  # which also loads the kernels, as a capture may not
            self._capture(function)
            return result

    def _capture(self, function: Callable[[], Result]) -> None:
        # `torch.cuda.graph` would wait for the GPU, and empty the allocator's cache.
        self._stream = self._stream or torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        pool = None if self._graph is None else self._graph.pool()
        with CAPTURING, _without_collection(), torch.cuda.stream(self._stream):
            _begin(graph, pool)
            try:
                output = function()
            finally:
                graph.capture_end()
        self._graph, self._output = graph, output


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """PyTorch 2.11 has a seed tensor for all graphs, which the first makes and each one writes.

    Made outside inference mode and written inside, it suits the process's other graphs in either.
    """
    is_shared = torch.__version__ < "2.12"
    if is_shared:
        with torch.inference_mode(False):
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            graph.register_generator_state(generator)
    with torch.inference_mode(is_shared):
        graph.capture_begin(pool, capture_error_mode="thread_local")


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing some other graph would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
