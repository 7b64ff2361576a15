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
CASES += [("experts in int8", "-"), ("experts", "int8")]
EXPERTS = {"num_experts": 4, "moe_intermediate_size": WIDTH // 4}


def write_float(folder, architecture, width, depth, **options):
    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 4}
    with torch.device("meta"):
        model = tiny_model(
            architecture, **sizes, num_key_value_heads=4, num_hidden_layers=depth, **options
        )
    values = torch.randn(2 * WIDTH**2, dtype=torch.bfloat16)
    state = {k: values[: t.numel()].view(t.shape).clone() for k, t in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    model.save_pretrained(folder)


@pytest.mark.filterwarnings("ignore:transformers alone misreads")
def test_loading_and_quantizing_on_load(tmp_path):
    for size, width, depth in (("small", 128, 1), ("large", WIDTH, 16)):
        root = tmp_path / size
        write_float(root / "float", "llama", width, depth)
        write_float(root / "experts", "qwen3_moe", width, depth, **EXPERTS)
        for source, scheme, name in (
            ("float", "int8", "int8"),
            ("float", "int4", "int4"),  # Quark's is repacked
            ("experts", "int8", "experts in int8"),
        ):
            config = narrowbit.NarrowbitConfig(scheme)
            model = narrowbit.load(root / source, quantization_config=config)
            narrowbit.save(model, root / name, format="quark")
    command = [sys.executable, "-m", "checkpoint.peak_memory"]
    for name, scheme in CASES:
        command += [tmp_path / "small" / name, tmp_path / "large" / name, scheme]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert len(lines) == len(CASES), done.stderr
    for case, measured in zip(CASES, map(json.loads, lines), strict=True):
        print(case, measured)
        limit = 1.1 * measured["final"] + 2 * WIDTH**2 + NEIGHBOURS
        if "experts" in case[0]:  # they are copied, so the file's pages come on top
            limit += measured["cached"]
        assert 0.9 * measured["final"] < measured["peak"] < limit, case
