"""The footprint of Llama-3.1-8B in each scheme, counted on a model that holds no data."""

from collections.abc import Iterator, Sequence

import torch
import transformers

from narrowbit._bench.table import Table
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.schemes import Scheme

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}


def tables(schemes: Sequence[Scheme]) -> Iterator[Table]:
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model("llama", **LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    float_bytes = model.get_memory_footprint()
    blocks = model.model.layers
    layers = {name: m for name, m in blocks.named_modules() if isinstance(m, torch.nn.Linear)}
    table = Table(f"Llama-3.1-8B, every parameter and buffer ({float_bytes / 1e9:.2f} GB in fp16)")
    for scheme in schemes:
        for name, layer in layers.items():
            sizes = layer.in_features, layer.out_features
            quantized = QuantizedLinear(
                *sizes, False, scheme=scheme, device="meta", dtype=model.dtype
            )
            blocks.set_submodule(name, quantized)
        ours = model.get_memory_footprint()
        table.rows.append(
            {"scheme": scheme.name, "GB": ours / 1e9, "x smaller": float_bytes / ours}
        )
    yield table
