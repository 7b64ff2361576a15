"""Single diffusers blocks, with the keywords of a call, and the checks that their tests share."""

import torch
from diffusers.models.transformers import (
    transformer_flux,
    transformer_qwenimage,
    transformer_wan,
    transformer_z_image,
)

from narrowbit import ops

KINDS = ("flux double", "flux single", "qwen-image", "z-image", "wan")


def make_block(kind, *, heads=2, head_size=32, device="cpu", dtype=torch.float32, **options):
    """In a list, which is a model as far as `quantize` and `optimize` care."""
    width = heads * head_size
    with torch.device(device):
        if kind == "flux double":
            block = transformer_flux.FluxTransformerBlock(width, heads, head_size)
        elif kind == "flux single":
            block = transformer_flux.FluxSingleTransformerBlock(width, heads, head_size)
        elif kind == "qwen-image":
            block = transformer_qwenimage.QwenImageTransformerBlock(
                width, heads, head_size, **options
            )
        elif kind == "z-image":
            options = {"qk_norm": True} | options
            # Its network is 8/3 as wide.
            sizes = 3 * width, 3 * heads, 3 * heads
            block = transformer_z_image.ZImageTransformerBlock(0, *sizes, 1e-5, **options)
        else:
            options = {"cross_attn_norm": True} | options
            block = transformer_wan.WanTransformerBlock(width, 3 * width, heads, **options)
    model = torch.nn.ModuleList([block]).eval().requires_grad_(False)
    # Gains of 1 would hide mistakes in handling them.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(dtype)


def keywords_for(kind, model, *, batch=2, tokens=21, text=7):
    attention = next(module for module in model.modules() if hasattr(module, "to_q"))
    width, pairs = attention.inner_dim, attention.inner_dim // attention.heads // 2
    like = next(p for p in model.parameters() if p.dim() == 1)

    def normal(*shape):
        return torch.randn(shape, device=like.device).to(like.dtype)

    def turns(*shape):
        return torch.exp(3j * normal(*shape, pairs).float())

    def tables(*shape):
        both = turns(*shape).repeat_interleave(2, dim=-1)
        return both.real.contiguous(), both.imag.contiguous()

    image = normal(batch, tokens, width)
    if kind == "z-image":
        fixed = {"x": image, "attn_mask": None, "freqs_cis": turns(batch, tokens)}
        return fixed | {"adaln_input": normal(batch, min(width, 256))}
    both = {"hidden_states": image, "encoder_hidden_states": normal(batch, text, width)}
    if kind == "wan":
        return both | {"temb": normal(batch, 6, width), "rotary_emb": tables(1, tokens, 1)}
    both["temb"] = normal(batch, width)
    if kind == "qwen-image":
        rotation = turns(tokens), turns(text)
        return both | {"encoder_hidden_states_mask": None, "image_rotary_emb": rotation}
    return both | {"image_rotary_emb": tables(text + tokens)}


def flat(outputs):
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    return torch.cat([output.flatten() for output in outputs])


def original(model, keywords):
    return flat(type(model[0]).forward(model[0], **keywords))


class FusedCalls:
    """Counts the calls of an operation that each fused block makes at least once."""

    def __init__(self, monkeypatch):
        self.count, operation = 0, ops.activate

        def counted(*arguments, **options):
            self.count += 1
            return operation(*arguments, **options)

        monkeypatch.setattr(ops, "activate", counted)

    def run(self, model, keywords, *, fused):
        """The output of a call that has to take that path. A first call may only verify."""
        model[0](**keywords)
        before = self.count
        output = flat(model[0](**keywords))
        assert (self.count > before) == fused
        return output
