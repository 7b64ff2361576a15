"""The real packages' side of the interchange tests, in a process without narrowbit.

FOLDER/recipes.json maps names to a float model and how to quantize it: a preset of
compressed-tensors, or bitsandbytes' options. Each is written to FOLDER/theirs. Then the checkpoints
there and in FOLDER/ours run on FOLDER/ids.pt. Outputs, or the error, go to FOLDER/results.pt.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def load(folder, auto_class=None, **options):
    if auto_class is None:
        config = transformers.AutoConfig.from_pretrained(folder)
        auto_class = getattr(transformers, config.architectures[0])
    model = auto_class.from_pretrained(folder, device_map="cpu", **options)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # that path rounds its input to bf16
            layer.support_avx512bf16_for_cpu = False
    return model


def run(folder, ids):
    if folder.name.endswith("below a head"):
        model = load(folder, transformers.AutoModelForSequenceClassification)
        assert type(model.classifier) is torch.nn.Linear
        return model.base_model(input_ids=ids)[0]
    model = load(folder)
    extra = {"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **extra)[0]


def weight_range(weight, arguments):
    if arguments.strategy == "group":
        return weight.unflatten(1, (-1, arguments.group_size)).aminmax(dim=2)
    if arguments.strategy == "block":
        padding = (0, -weight.shape[1] % 128, 0, -weight.shape[0] % 128)
        padded = torch.nn.functional.pad(weight.abs(), padding)
        amax = padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).amax((1, 3))
    elif arguments.strategy == "channel":
        amax = weight.abs().amax(1, keepdim=True)
    else:
        amax = weight.abs().max()
    return -amax, amax


def compress(source, folder, preset, group_size=None, dtype="auto"):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    if group_size:
        config.config_groups[preset].weights.group_size = group_size
    apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            limits = weight_range(layer.weight, scheme.weights)
            scales, zero_points = calculate_qparams(*limits, scheme.weights)
            layer.weight_scale.copy_(scales)
            if not scheme.weights.symmetric:
                layer.weight_zero_point.copy_(zero_points)
            if hasattr(layer, "input_scale"):
                layer.input_scale.fill_(5 / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def pack(source, folder, blocksize=None, dtype="auto", **options):
    from bitsandbytes.nn import Linear4bit, Params4bit

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = load(source, dtype=dtype, quantization_config=config)
    if blocksize:  # transformers has no option for it
        floats = load(source, dtype=dtype)
        for path, layer in model.named_modules():
            if isinstance(layer, Linear4bit):
                weight = floats.get_submodule(path).weight.data
                layer.weight = Params4bit(weight, False, blocksize=blocksize, module=layer).to(
                    "cpu"
                )
    model.save_pretrained(folder)


def produce(root):
    for name, recipe in json.loads((root / "recipes.json").read_text()).items():
        source = recipe.pop("source")
        (compress if "preset" in recipe else pack)(source, root / "theirs" / name, **recipe)


def checkpoints(root):
    return [*(root / "ours").iterdir(), *(root / "theirs").iterdir()]


def main(root):
    produce(root)
    ids, results = torch.load(root / "ids.pt"), {}
    for folder in checkpoints(root):
        try:
            results[folder.name] = run(folder, ids)
        except Exception as error:
            results[folder.name] = f"{type(error).__name__}: {error}"
    assert "narrowbit" not in sys.modules
    torch.save(results, root / "results.pt")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
