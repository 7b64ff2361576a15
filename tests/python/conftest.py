from pathlib import Path

import pytest
import torch

from narrowbit._library import native
from onednn_products import onednn_products

CPU_ISAS = ["portable", "avx2", "avx512"]
GPU_PATHS = ["cuda", "cuda-sm80"]
KERNEL_TESTS = [Path(__file__).with_name(folder) for folder in ("ops", "compat", "nn")]


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: downloads a model from Hugging Face")


def pytest_collection_modifyitems(items):
    # Real models take minutes. Started last, they would leave the other workers idle.
    slow_files = {item.path for item in items if item.get_closest_marker("hub")}
    items.sort(key=lambda item: item.path not in slow_files)


def require_cuda():
    info = native.cuda_info()
    if not info["devices"] or not torch.cuda.is_available():
        pytest.skip(f"needs a GPU: {info['problem'] or 'PyTorch sees none'}")


def on_gpu_path(name):
    require_cuda()
    was_forced = native.cuda_info()["devices"][0]["path"] == "sm80"
    native.force_sm80_path(name == "cuda-sm80")
    yield "cuda"
    native.force_sm80_path(was_forced)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_cuda()
    return request.param


@pytest.fixture(params=[*CPU_ISAS, *GPU_PATHS])
def backend(request):
    """The name of a device, with each of its code paths switched on in turn."""
    if request.param in CPU_ISAS:
        info = native.cpu_info()
        if CPU_ISAS.index(request.param) > CPU_ISAS.index(info["best_isa"]):
            pytest.skip(f"this processor lacks {request.param}")
        native.limit_cpu_isa(request.param)
        yield "cpu"
        native.limit_cpu_isa(info["active_isa"])
    else:
        yield from on_gpu_path(request.param)


@pytest.fixture(params=GPU_PATHS)
def gpu_backend(request):
    yield from on_gpu_path(request.param)


@pytest.fixture
def cuda():
    require_cuda()
    return "cuda"


@pytest.fixture
def roomy_cuda(cuda):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    yield cuda
    torch.cuda.empty_cache()


@pytest.fixture
def fast_float_products():
    with onednn_products():
        yield


@pytest.fixture(autouse=True)
def _threaded_kernels(request):
    """A worker may have a single thread, but the kernels must also be tested sharing out work."""
    threads = torch.get_num_threads()
    is_raised = threads == 1 and any(map(request.path.is_relative_to, KERNEL_TESTS))
    if is_raised:
        torch.set_num_threads(2)
    yield
    if is_raised:
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
