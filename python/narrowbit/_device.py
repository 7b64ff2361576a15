"""Where a command runs."""

import torch

from narrowbit._library import native


def choose_device(name: str | None) -> torch.device:
    """The named device, or by default a GPU if both PyTorch and our kernels can use one."""
    if name is None:
        return torch.device("cpu" if _cuda_problem() else "cuda")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"--device is {name!r}, but needs to be cpu, cuda or cuda:N")
    if device.type == "cuda":
        if problem := _cuda_problem():
            raise ValueError(f"--device is {name!r}, but {problem}; see `narrowbit doctor`")
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(f"--device is {name!r}, but the last GPU is cuda:{count - 1}")
    return device


def _cuda_problem() -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    info = native.cuda_info()
    if not info["built"]:
        return "narrowbit was built without CUDA"
    return None if info["devices"] else info["problem"] or "narrowbit finds no GPU"
