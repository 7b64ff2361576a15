from collections.abc import Callable
from typing import Any, TypedDict

class CpuInfo(TypedDict):
    best_isa: str
    active_isa: str
    threads: int

class CudaDevice(TypedDict):
    name: str
    compute_capability: int
    path: str

class CudaInfo(TypedDict):
    built: bool
    toolkit_version: int
    driver_version: int
    problem: str
    devices: list[CudaDevice]

def version() -> str: ...
def cpu_info() -> CpuInfo: ...
def cuda_info() -> CudaInfo: ...
def limit_cpu_isa(name: str, /) -> None: ...
def force_sm80_path(forced: bool, /) -> None: ...
def bind_tensor_types(tensor: type, parameter: type, /) -> None: ...

# The operations, whose schemas are in narrowbit.ops._core.
def __getattr__(name: str) -> Callable[..., Any]: ...
