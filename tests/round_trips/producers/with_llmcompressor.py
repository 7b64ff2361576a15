"""llm-compressor and compressed-tensors. A recipe holds options of its `QuantizationModifier`."""

import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier


def produce(source, folder, calibration, **recipe):
    is_fp4 = "FP4" in recipe.get("scheme", "")  # which it can only decode to bf16
    dtype = torch.bfloat16 if is_fp4 else "auto"
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    samples = [{"input_ids": ids} for ids in calibration]
    oneshot(
        model=model,
        processor=transformers.AutoTokenizer.from_pretrained(source),
        recipe=QuantizationModifier(ignore=["lm_head"], **recipe),
        dataset=torch.utils.data.DataLoader(samples),
    )
    model.save_pretrained(folder)


def load(folder):
    def decode(layer):
        """The first forward pass has replaced the codes by floats."""
        is_quantized = getattr(getattr(layer, "quantization_scheme", None), "weights", None)
        return layer.weight.data if is_quantized else None

    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"), decode
