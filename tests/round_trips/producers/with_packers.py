"""The layer classes of AutoGPTQ and AutoAWQ, which pack given codes and decode them.

Neither package imports whole beside a current transformers, so their algorithms do not run. The
weights are rounded to the nearest code here, and a recipe is the config block.
"""

import importlib
import importlib.util
import json
import sys

import torch
import transformers
from safetensors.torch import load_file, save_file


def import_alone(name):
    """Imports a module without running its parents' `__init__`."""
    parts = name.split(".")
    for parent in (".".join(parts[:depth]) for depth in range(1, len(parts))):
        if parent not in sys.modules:
            sys.modules[parent] = importlib.util.module_from_spec(importlib.util.find_spec(parent))
    return importlib.import_module(name)


GPTQ = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
AWQ = import_alone("awq.modules.linear.gemm")
AWQ.TRITON_AVAILABLE = False


def empty_layer(layer, block):
    sizes = (4, block["group_size"], layer.in_features, layer.out_features, layer.bias is not None)
    return GPTQ(*sizes) if block["quant_method"] == "gptq" else AWQ.WQLinear_GEMM(*sizes, "cpu")


def packed_layer(layer, block):
    size = layer.in_features if block["group_size"] == -1 else block["group_size"]
    order = (torch.randperm if block.get("desc_act") else torch.arange)(layer.in_features)
    amax = layer.weight[:, order].unflatten(1, (-1, size)).abs().amax(2)
    if block.get("sym"):
        scales, zeros = amax / 7, torch.full_like(amax, 8)
    else:  # any of these zero points leaves room for every weight of its group
        scales, zeros = amax / 4, torch.randint(4, 12, amax.shape).to(amax)
    if block["quant_method"] == "awq":
        scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
        return AWQ.WQLinear_GEMM.from_linear(layer, 4, size, False, scales, zeros)
    packed = empty_layer(layer, block)
    packed.pack(layer, scales, zeros, (order.argsort() // size).int())
    return packed


def swap_layers(model, build, block):
    for path, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            model.model.layers.set_submodule(path, build(layer, block))


def produce(source, folder, calibration, **block):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    swap_layers(model, packed_layer, block)
    model.config.quantization_config = block
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})


def load(folder):
    block = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config)
    swap_layers(model, empty_layer, block)
    model.load_state_dict(load_file(folder / "model.safetensors"))

    def decode(layer):
        if not hasattr(layer, "qweight"):
            return None
        inputs = layer.infeatures if isinstance(layer, GPTQ) else layer.in_features
        return layer(torch.eye(inputs, dtype=torch.float16)[None])[0].T

    return model, decode
