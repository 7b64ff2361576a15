"""The compressed-tensors package's side of test_interchange.py, in a process without narrowbit.

It runs each checkpoint in FOLDER/ours, and writes and runs one for each preset in FOLDER/theirs.
Outputs, or the error, go to FOLDER/results.pt.
"""

import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams


def run(folder, ids):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    extra = {"decoder_input_ids": ids[:, :5]} if config.is_encoder_decoder else {}
    return model(input_ids=ids, **extra)[0]


def weight_range(weight, strategy):
    if strategy == "block":
        padding = (0, -weight.shape[1] % 128, 0, -weight.shape[0] % 128)
        padded = torch.nn.functional.pad(weight.abs(), padding)
        return padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).amax((1, 3))
    return weight.abs().amax(1, keepdim=True) if strategy == "channel" else weight.abs().max()


def produce(source, preset, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            amax = weight_range(layer.weight, scheme.weights.strategy)
            layer.weight_scale.copy_(calculate_qparams(-amax, amax, scheme.weights)[0])
            if hasattr(layer, "input_scale"):
                layer.input_scale.fill_(5 / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def main(root, presets):
    for preset in presets:
        source = "float-bf16" if preset == "FP8_DYNAMIC" else "float"
        produce(root / source, preset, root / "theirs" / preset)
    ids, results = torch.load(root / "ids.pt"), {}
    for folder in [*(root / "ours").iterdir(), *(root / "theirs").iterdir()]:
        try:
            results[folder.name] = run(folder, ids)
        except Exception as error:
            results[folder.name] = f"{type(error).__name__}: {error}"
    assert "narrowbit" not in sys.modules
    torch.save(results, root / "results.pt")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]), sys.argv[2:])
