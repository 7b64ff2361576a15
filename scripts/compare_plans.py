"""Gates plans that were chosen without measuring, at a size to which `narrowbit tune` was held.

    python scripts/compare_plans.py MODEL BYTES CALIBRATION_FILE TEXT_FILE

Each mixes the same calibrated int4 and int8-weight layers as a tuned plan does. Five are random,
and one takes blocks from both ends of the model.
"""

import random
import re
import statistics
import sys
from pathlib import Path

import torch
import transformers

import narrowbit
from narrowbit._calibration import study_model, text_windows
from narrowbit._calibration.outliers import fused_groups
from narrowbit._nn import SCHEMES
from narrowbit._plan.plan import plan_for
from narrowbit._quality.language.quantization import twin_of
from narrowbit._quantize import plan_candidates, quantize_with_report
from narrowbit._text_file import read_text

RANDOM_PLANS = 5


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.parameters())


def block_of(group: list[str]) -> int:
    return int(re.findall(r"\d+", group[0])[0])


def main(source: str, size: str, calibration: str, text: str) -> None:
    model = narrowbit.load(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    windows = text_windows(tokenizer, read_text(Path(calibration)), model=model)
    layers = plan_candidates(model, None).layers
    wanted = dict.fromkeys(layers, (SCHEMES["int4"],))
    study = study_model(model, layers, wanted, windows, None, lambda *_: None)
    four, eight = (narrowbit.quantize(twin_of(model), name) for name in ("int4", "int8-weight"))
    print(f"int4 takes {weight_bytes(four):,} bytes, and int8 {weight_bytes(eight):,}")

    def gated(label: str, order: list[list[str]]) -> float:
        schemes, room = dict.fromkeys(layers, "int4"), int(size) - weight_bytes(four)
        for group in order:
            growth = sum(
                weight_bytes(eight.get_submodule(name)) - weight_bytes(four.get_submodule(name))
                for name in group
            )
            if growth <= room:
                schemes, room = schemes | dict.fromkeys(group, "int8-weight"), room - growth
        candidate = twin_of(model)
        quantize_with_report(candidate, plan_for(schemes, {}), study=study)
        kl = narrowbit.gate(model, narrowbit.optimize(candidate), text=text)["kl_mean"]
        print(f"{label}: {weight_bytes(candidate):,} bytes, KL {kl:.4f}", flush=True)
        return kl

    groups = fused_groups(layers)
    last = max(map(block_of, groups))
    from_the_ends = sorted(groups, key=lambda group: min(block_of(group), last - block_of(group)))
    gated("First and last blocks", from_the_ends)
    scores = [
        gated(f"Random plan {seed}", random.Random(seed).sample(groups, len(groups)))
        for seed in range(RANDOM_PLANS)
    ]
    print(f"Mean of the random plans: KL {statistics.mean(scores):.4f}")


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
