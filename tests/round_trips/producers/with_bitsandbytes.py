"""bitsandbytes. A recipe holds options of `BitsAndBytesConfig`."""

import bitsandbytes
import transformers


def produce(source, folder, calibration, **recipe):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **recipe)
    options = {"quantization_config": config, "device_map": "cpu"}
    transformers.AutoModelForCausalLM.from_pretrained(source, **options).save_pretrained(folder)


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    for layer in model.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            layer.support_avx512bf16_for_cpu = False  # that path reorders the codes in place

    def decode(layer):
        if not isinstance(layer, bitsandbytes.nn.Linear4bit):
            return None
        return bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)

    return model, decode
