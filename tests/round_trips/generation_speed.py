"""python generation_speed.py FOLDER prints tokens/s from a Quark checkpoint, here and in amd-quark.

Both generate greedily on the CPU in the checkpoint's dtype. A FOLDER that does not exist is first
made by amd-quark: SmolLM2-135M-Instruct with static per-tensor int8 weights and inputs.
"""

import sys
import time
from pathlib import Path

import torch
import transformers

import narrowbit
from producers import with_quark
from variants import template

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The harbour froze early that winter, and the ferry stayed tied up until"
NEW_TOKENS, REPEATS = 32, 5


def tokens_per_second(model, ids):
    start = time.perf_counter()
    model.generate(ids, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    return NEW_TOKENS / (time.perf_counter() - start)


def main(folder):
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
    if not folder.exists():
        with_quark.produce(MODEL, folder, ids, **template("int8"))
    models = {"narrowbit": narrowbit.load(folder), "amd-quark": with_quark.load(folder)[0]}
    # They take turns, so that other work on the machine slows both alike.
    runs = [[tokens_per_second(model, ids) for model in models.values()] for _ in range(REPEATS)]
    ours, theirs = map(max, zip(*runs, strict=True))
    print(
        f"{ours:.1f} tokens/s in narrowbit and {theirs:.1f} in amd-quark: {ours / theirs:.1f}x, "
        f"with {torch.get_num_threads()} thread(s)"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
