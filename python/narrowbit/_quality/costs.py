"""The time and the peak memory that one model takes, whatever else the process holds."""

import contextlib
import itertools
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import nn

from narrowbit._heap import release_freed_memory
from narrowbit._quality.results import Cost


class Meter:
    """Adds up stretches of work by one model. It keeps no reference to `modules`.

    The peak is the model's tensors on `device`, plus the most that a stretch allocated: as PyTorch
    counts it on a GPU, and as Linux counts resident pages on a CPU. Elsewhere it is unknown.
    """

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        held = (itertools.chain(module.parameters(), module.buffers()) for module in modules)
        tensors = {id(tensor): tensor for tensor in itertools.chain(*held)}.values()
        resident = [tensor for tensor in tensors if tensor.device.type == device.type]
        self.seconds = 0.0
        self._weight_bytes = sum(tensor.nbytes for tensor in tensors)
        self._resident_bytes = sum(tensor.nbytes for tensor in resident)
        self._rise: int | None = None
        self._gpus: set[int] = set()
        if device.type == "cuda":
            own = torch.cuda.current_device() if device.index is None else device.index
            self._gpus = {own, *(tensor.device.index for tensor in resident)}

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Resets the process's own record of its peak."""
        memory = _GpuMemory(self._gpus) if self._gpus else _CpuMemory(trim=self._rise is None)
        start = self._now()
        yield
        self.seconds += self._now() - start
        if (rise := memory.rise()) is not None:
            self._rise = max(rise, self._rise or 0)

    def cost(self, tokens: int | None = None) -> Cost:
        peak = None if self._rise is None else self._resident_bytes + self._rise
        rate = None if tokens is None else tokens / self.seconds
        return Cost(self.seconds, peak, self._weight_bytes, rate)

    def _now(self) -> float:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()


class _GpuMemory:
    def __init__(self, gpus: set[int]) -> None:
        self._before = {gpu: torch.cuda.memory_allocated(gpu) for gpu in gpus}
        for gpu in gpus:
            torch.cuda.synchronize(gpu)  # which also starts CUDA, as the reset needs
            torch.cuda.reset_peak_memory_stats(gpu)

    def rise(self) -> int:
        return sum(torch.cuda.max_memory_allocated(gpu) - old for gpu, old in self._before.items())


class _CpuMemory:
    def __init__(self, trim: bool) -> None:
        self._before: dict[str, int] | None = None
        if trim:  # pages that were freed but kept would serve the work without showing
            release_freed_memory()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._before = _status()

    def rise(self) -> int | None:
        before = self._before
        if before is None or not {"VmHWM", "VmRSS", "RssFile"} <= before.keys():
            return None
        after = _status()
        # Mapped weights are paged in on first use, and are counted already.
        paged_in = max(after["RssFile"] - before["RssFile"], 0)
        return max(after["VmHWM"] - before["VmRSS"] - paged_in, 0)


def _status() -> dict[str, int]:
    sizes = re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {name: 1024 * int(size) for name, size in sizes}
