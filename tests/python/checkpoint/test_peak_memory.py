"""Loading takes the model's final size, one float layer and a tenth. Add -s to see the figures."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowbit
from tiny_models import tiny_model

pytestmark = pytest.mark.skipif(
    not Path("/proc/self/clear_refs").exists(), reason="needs Linux's /proc to reset the peak"
)

WIDTH = 1024
NEIGHBOURS = 12 << 20  # cached pages that Linux maps along with those of the small tensors
# The checkpoint, and the scheme to quantize it to while loading.
CASES = [("int8", "-"), ("int4", "-"), ("float", "int8"), ("float", "nf4")]


def test_loading_and_quantizing_on_load(tmp_path):
    for size, width, depth in (("small", 128, 1), ("large", WIDTH, 16)):
        sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 4}
        with torch.device("meta"):
            model = tiny_model(**sizes, num_key_value_heads=4, num_hidden_layers=depth)
        values = torch.randn(WIDTH**2, dtype=torch.bfloat16)
        state = {
            k: values[: t.numel()].view(t.shape).clone() for k, t in model.state_dict().items()
        }
        model.load_state_dict(state, assign=True)
        model.save_pretrained(folder := tmp_path / size / "float")
        for scheme in ("int8", "int4"):  # Quark's int4 is repacked
            model = narrowbit.load(folder, quantization_config=narrowbit.NarrowbitConfig(scheme))
            narrowbit.save(model, tmp_path / size / scheme, format="quark")
    command = [sys.executable, "-m", "checkpoint.peak_memory"]
    for name, scheme in CASES:
        command += [tmp_path / "small" / name, tmp_path / "large" / name, scheme]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert len(lines) == len(CASES), done.stderr
    for case, measured in zip(CASES, map(json.loads, lines), strict=True):
        print(case, measured)
        limit = 1.1 * measured["final"] + 2 * WIDTH**2 + NEIGHBOURS
        assert 0.9 * measured["final"] < measured["peak"] < limit, case
