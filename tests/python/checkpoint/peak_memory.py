"""python -m checkpoint.peak_memory SMALL LARGE [SCHEME] ... prints what loading LARGE takes.

Arguments come in threes; a SCHEME of "-" loads the checkpoint as it is. The figure is the rise of
the peak resident size, which counts the pages of mapped files too. SMALL is loaded first, so that
no code is paged in meanwhile, and each case has a process of its own.
"""

import json
import os
import re
import sys
from pathlib import Path

import torch
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM  # noqa: F401  (once, for all the processes)

from narrowbit import NarrowbitConfig, load


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(small, large, scheme):
    options = {} if scheme == "-" else {"quantization_config": NarrowbitConfig(scheme)}
    load(small, **options)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, mapped_before = resident("VmRSS"), resident("RssFile")
    model = load(large, **options)
    cached = resident("RssFile") - mapped_before  # which transformers maps as it lists the tensors
    for tensor in model.parameters():  # what stays mapped counts as loaded
        tensor.flatten().view(torch.uint8).max()
    peak = resident("VmHWM") - before
    return {"peak": peak, "cached": cached, "final": model.get_memory_footprint()}


if __name__ == "__main__":
    for case in zip(*[iter(sys.argv[1:])] * 3, strict=True):
        if not os.fork():
            print(json.dumps(measure(*case)), flush=True)
            os._exit(0)
        os.wait()
