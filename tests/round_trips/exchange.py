"""Hands checkpoints and recipes to a producer's process, and compares what comes back."""

import subprocess
import sys
from pathlib import Path

import torch

import narrowbit


def run_producer(package, root, recipes, ids, calibration):
    jobs = {"recipes": recipes, "ids": ids, "calibration": calibration}
    torch.save(jobs, root / "jobs.pt")
    command = [sys.executable, "-m", "producers", package, root]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def their_results(folder):
    results = torch.load(folder.parents[1] / f"{folder.name}.pt")
    assert "error" not in results, results["error"]
    return results


def assert_same_weights(model, theirs, rtol=0.0):
    layers = {p: m for p, m in model.named_modules() if isinstance(m, narrowbit.QuantizedLinear)}
    assert layers.keys() == theirs.keys()
    for path, weight in theirs.items():
        torch.testing.assert_close(layers[path].dequantize(weight.dtype), weight, rtol=rtol, atol=0)
