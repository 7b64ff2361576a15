"""transformers' own `fp8` method, whose kernels need a GPU. Here it only codes and decodes."""

import json
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize


def produce(source, folder, calibration, **recipe):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = transformers.FineGrainedFP8Config(**recipe)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    state = model.state_dict()
    for name in [name for name in state if name.endswith("proj.weight")]:
        state |= quantize.convert({name: [state[name]]})
    model.config.quantization_config = json.loads(config.to_json_string())
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def load(folder):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)

    def decode(layer):
        is_projection = isinstance(layer, torch.nn.Linear) and layer is not model.lm_head
        return layer.weight.data if is_projection else None

    return model, decode
