"""python -m producers PACKAGE FOLDER does the jobs in FOLDER/jobs.pt.

Recipes are written to FOLDER/theirs. Then each checkpoint there and in FOLDER/ours is run, and
what came of it goes to FOLDER/NAME.pt.
"""

import importlib
import sys
import traceback
from pathlib import Path

import torch

from measures import evaluate


def run(package, folder, jobs):
    model, decode = package.load(folder)
    results = evaluate(model.eval(), jobs["ids"])
    layers = {path: decode(module) for path, module in model.named_modules()}
    return results | {"weights": {path: w for path, w in layers.items() if w is not None}}


def main(package, root):
    jobs = torch.load(root / "jobs.pt")
    folders = [*root.glob("ours/*"), *(root / "theirs" / name for name in jobs["recipes"])]
    for folder in folders:
        try:
            if folder.parent.name == "theirs":
                recipe = dict(jobs["recipes"][folder.name])
                package.produce(recipe.pop("source"), folder, jobs["calibration"], **recipe)
            results = run(package, folder, jobs)
        except Exception:  # it fails the tests of this checkpoint, and no others
            results = {"error": traceback.format_exc()}
        torch.save(results, root / f"{folder.name}.pt")
    assert "narrowbit" not in sys.modules


with torch.no_grad():
    main(importlib.import_module(f"producers.with_{sys.argv[1]}"), Path(sys.argv[2]))
