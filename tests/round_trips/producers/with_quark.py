"""amd-quark. A recipe names one of its templates, or gives fields of its tensor specs."""

import json
import re

import torch
import transformers
from quark.torch import (
    LLMTemplate,
    ModelQuantizer,
    export_safetensors,
    import_model_from_safetensors,
)
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.quantization.config.config import AWQConfig, QConfig, QLayerConfig, QTensorConfig
from safetensors.torch import load_file, save_file

OBSERVERS = {
    "per_tensor": "PerTensorMinMaxObserver",
    "per_channel": "PerChannelMinMaxObserver",
    "per_group": "PerGroupMinMaxObserver",
}
DEFAULTS = {"is_dynamic": False, "ch_axis": None, "group_size": None, "symmetric": True}
DEFAULTS |= {"round_method": "half_even", "scale_type": "float"}


def tensor_spec(fields):
    if fields is None:
        return None
    return QTensorConfig.from_dict(
        DEFAULTS | {"observer_cls": OBSERVERS[fields["qscheme"]]} | fields
    )


def layer_config(weight, inputs=None):
    return QLayerConfig(weight=tensor_spec(weight), input_tensors=tensor_spec(inputs))


def produce(
    source, folder, calibration, template=None, specs=(), layers=None, exclude=(), **export
):
    if template:
        config = LLMTemplate.get("llama").get_config(**template)
    else:
        config = QConfig(
            global_quant_config=layer_config(*specs),
            layer_quant_config={glob: layer_config(*own) for glob, own in (layers or {}).items()},
            exclude=["lm_head", *exclude],
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    quantizer = ModelQuantizer(config)
    batches = torch.utils.data.DataLoader(calibration, batch_size=1)
    model = quantizer.freeze(quantizer.quantize_model(model, batches))
    if export.get("custom_mode") == "awq":  # it wants the algorithm named, which changes no layout
        model.quant_config.algo_config = [AWQConfig()]
    export_safetensors(model, folder, **export)
    if export.get("custom_mode") == "awq":  # it warns that it garbles the names here
        tensors = load_file(folder / "model.safetensors")
        fixed = {ungarbled(name, tensor): tensor.clone() for name, tensor in tensors.items()}
        save_file(fixed, folder / "model.safetensors", {"format": "pt"})


def ungarbled(name, tensor):
    name = re.sub("q(scales|qzeros)$", r"\1", name)
    return name.replace(".qweight", ".weight") if tensor.is_floating_point() else name


def load(folder):
    block = json.loads((folder / "config.json").read_text())["quantization_config"]
    if isinstance(block.get("global_quant_config", {}).get("weight"), dict):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    else:  # transformers hands other methods to other packages, and garbles weights in stages
        config = transformers.AutoConfig.from_pretrained(folder)
        del config.quantization_config
        model = transformers.AutoModelForCausalLM.from_config(config)
        model = import_model_from_safetensors(model, str(folder))

    def decode(layer):
        is_quantized = isinstance(layer, QParamsLinear) and layer.weight_quantizer is not None
        return layer._get_qweight(layer.weight).to(model.dtype) if is_quantized else None

    return model, decode
