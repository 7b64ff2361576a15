import pytest
import torch


@pytest.fixture
def fp32_sums():
    """PyTorch's product, which 4-bit layers use for many rows, may else keep 16-bit sums."""
    flags = torch.backends.cuda.matmul  # it computes its attributes, so monkeypatch cannot undo
    names = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    before = {name: getattr(flags, name) for name in names}
    for name in names:
        setattr(flags, name, False)
    yield
    for name, value in before.items():
        setattr(flags, name, value)
