"""Writes llm-compressor's calibrated checkpoints of SmolLM2, for `narrowbit gate` to score.

    python tests/round_trips/calibrated_peers.py CALIBRATION_FILE FOLDER [NAME ...]

They see the windows that `narrowbit quantize --calibration` takes, and have int4's groups.
"""

import sys
from pathlib import Path

import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.smoothquant import SmoothQuantModifier

from narrowbit._calibration import text_windows
from narrowbit._text_file import read_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORE = {"ignore": ["lm_head"]}


def int4_group(targets, size):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    return {"targets": [targets], "weights": weights | {"group_size": size}}


def recipes():
    groups = {
        "group_0": int4_group(r"re:.*\.(q|k|v|o|gate|up)_proj$", 64),
        "group_1": int4_group(r"re:.*\.down_proj$", 128),
    }
    int8 = {"targets": "Linear", "scheme": "W8A8", **IGNORE}
    return {
        "gptq": [GPTQModifier(config_groups=groups, **IGNORE)],
        "smoothquant": [SmoothQuantModifier(smoothing_strength=0.8), QuantizationModifier(**int8)],
        "smoothquant-gptq": [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**int8)],
    }


def main(calibration, folder, *names):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    windows = text_windows(tokenizer, read_text(Path(calibration)))
    for name in names or recipes():
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        dataset = torch.utils.data.DataLoader([{"input_ids": ids[0]} for ids in windows])
        oneshot(model=model, processor=tokenizer, recipe=recipes()[name], dataset=dataset)
        model.save_pretrained(Path(folder, name))
        tokenizer.save_pretrained(Path(folder, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
