"""On the real sizes, which the constructors give by default, without their data."""

import re

import pytest
import torch

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import diffusers

import narrowbit
from diffusion.support import float_names, quantized_names
from narrowbit._nn import SCHEMES
from narrowbit._selection.layers import SENSITIVE, select_layers

_ATTENTION = "to_q to_k to_v to_out.#"
_JOINT = f"{_ATTENTION} add_q_proj add_k_proj add_v_proj to_add_out"
_FEED_FORWARD = "net.#.proj net.#"


def below(parents, children):
    return {f"{parent}.{child}" for parent in parents.split() for child in children.split()}


_DUAL = below("attn", _JOINT) | below("ff ff_context", _FEED_FORWARD)
_BASIC = below("attn1 attn2", _ATTENTION) | below("ff", _FEED_FORWARD)
# The layers that are quantized, by their names within a block.
_CASES = {
    "FluxTransformer2DModel": (
        {"guidance_embeds": True},
        _DUAL | {"proj_mlp", "proj_out"},
    ),
    "QwenImageTransformer2DModel": (
        {"num_layers": 2},
        below("attn", _JOINT) | below("img_mlp txt_mlp", _FEED_FORWARD),
    ),
    "ZImageTransformer2DModel": (
        {"n_layers": 2},
        below("attention", _ATTENTION) | below("feed_forward", "w1 w2 w3"),
    ),
    "WanTransformer3DModel": (
        {"num_layers": 2},
        below("attn1 attn2", _ATTENTION) | below("ffn", _FEED_FORWARD),
    ),
    "SD3Transformer2DModel": ({"num_layers": 2}, _DUAL),
    "PixArtTransformer2DModel": ({"num_layers": 2, "caption_channels": 4096}, _BASIC),
    "DiTTransformer2DModel": ({"num_layers": 2}, _BASIC - below("attn2", _ATTENTION)),
    "CogVideoXTransformer3DModel": ({"num_layers": 2}, _BASIC - below("attn2", _ATTENTION)),
    "ChromaTransformer2DModel": (
        {"num_layers": 1, "num_single_layers": 1},
        _DUAL | {"proj_mlp", "proj_out"},
    ),
    "Flux2Transformer2DModel": (
        {"num_layers": 1, "num_single_layers": 1},
        below("attn", f"{_JOINT} to_qkv_mlp_proj to_out")
        | below("ff ff_context", "linear_in linear_out"),
    ),
}


def selection_of(name, **config):
    with torch.device("meta"):
        model = getattr(diffusers, name)(**config)
    return model, select_layers(model, SCHEMES["fp8"], None, is_loaded=False)


@pytest.mark.parametrize("name", _CASES)
def test_only_the_blocks_attention_and_feed_forward_layers_are_taken(name):
    config, expected = _CASES[name]
    _, selection = selection_of(name, **config)
    within = [re.fullmatch(r"\w+\.\d+\.(.*)", path) for path in selection.layers]
    assert {re.sub(r"\b\d+\b", "#", match[1]) for match in within} == expected
    assert set(selection.kept_float.values()) == {SENSITIVE}


def test_flux_1_dev_sheds_more_than_a_third_of_its_bytes():
    model, selection = selection_of("FluxTransformer2DModel", guidance_embeds=True)
    total = sum(tensor.numel() for tensor in model.parameters())
    quantized = sum(layer.weight.numel() for layer in selection.layers.values())
    assert (round(total / 1e8), quantized) == (119, (2 * 19 + 38) * 12 * 3072**2)
    assert quantized / (2 * total) > 0.36


def test_a_unet_keeps_its_time_embeddings():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        use_linear_projection=True,
    ).eval()
    inputs = torch.randn(1, 4, 8, 8), 10, torch.randn(1, 7, 32)
    reference = model(*inputs).sample
    narrowbit.quantize(model, "int8")
    assert all("time_emb" in name for name in float_names(model))
    assert all(".attentions." in name for name in quantized_names(model))
    assert 0 < (model(*inputs).sample - reference).norm() < 0.02 * reference.norm()


def test_the_layer_that_gives_the_model_its_dtype_stays_float():
    class Model(diffusers.ModelMixin):
        _keep_in_fp32_modules = ("gain",)

        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(1))
            self.blocks = torch.nn.ModuleList(
                torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False, dtype=torch.bfloat16))
                for _ in range(2)
            )

    model = narrowbit.quantize(Model(), "fp8")
    assert (quantized_names(model), model.dtype) == ({"blocks.1.0"}, torch.bfloat16)
