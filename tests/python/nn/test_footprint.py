import pytest
import torch
import transformers

from narrowbit import QuantizedLinear
from narrowbit._nn import SCHEMES
from tiny_models import LLAMA_3_1_8B


def footprint(model):
    """Counts plain attributes too, where a repacked copy could hide."""
    loose = [value for module in model.modules() for value in vars(module).values()]
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, loose)]
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_llama_8b_shrinks_by_more_than_1_75(scheme):
    with torch.device("meta"):
        config = transformers.LlamaConfig(**LLAMA_3_1_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    before = footprint(model)
    blocks = model.model.layers
    for name, module in list(blocks.named_modules()):
        if isinstance(module, torch.nn.Linear):
            input_scale = 1.0 if "static" in scheme else None
            layer = QuantizedLinear.from_float(module, scheme, input_scale=input_scale)
            blocks.set_submodule(name, layer)
    assert before / footprint(model) > 1.75


@pytest.mark.parametrize("scheme", ["nf4", "fp4", "int4"])
@pytest.mark.parametrize("shape", [(4096, 14336), (576, 192)], ids=["llama-8b", "smollm2"])
def test_four_bits_take_at_most_4_3_with_everything_counted(scheme, shape):
    source = torch.nn.Linear(*shape, bias=False, device="meta", dtype=torch.bfloat16)
    layer = QuantizedLinear.from_float(source, scheme)
    assert 4 < 8 * footprint(layer) / source.weight.numel() <= 4.3
