"""FLUX.1's two kinds of block."""

from abc import abstractmethod
from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as stock
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._optimize.diffusion.attention import Attention, HeadNorms, Rotation, is_table
from narrowbit._optimize.diffusion.base import (
    IMAGE_TOKENS,
    TEXT_TOKENS,
    DiffusionBlock,
    as_rows,
    clipped,
)
from narrowbit._optimize.diffusion.parts import Norm, require_class, require_tanh
from narrowbit._optimize.diffusion.two_streams import Side, Stream, run_two_streams
from narrowbit._optimize.matching import require
from narrowbit._optimize.projection import Projection


class _FluxBlock(DiffusionBlock):
    def __init__(self, block: Any) -> None:
        attention = Attention(block.attn, stock.FluxAttention, stock.FluxAttnProcessor)
        super().__init__(block, attention, Norm(block.attn.norm_q).weight)

    def forward(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        text, image, options = encoder_hidden_states, hidden_states, joint_attention_kwargs or {}
        if not self.takes(text, image, condition=temb) or options.keys() - {"attention_mask"}:
            return NotImplemented
        rotation = None
        if image_rotary_emb is not None:
            shape = text.shape[1] + image.shape[1], self.attention.head_size
            if not all(is_table(table, image, shape) for table in image_rotary_emb):
                return NotImplemented
            rotation = Rotation(*(as_rows(table.unsqueeze(0)) for table in image_rotary_emb))
        return self._run(text, image, temb, rotation, options.get("attention_mask"))

    def verify(self, block: Any) -> float:
        probes = self.probes()
        inputs = {
            "hidden_states": self.stream(probes, IMAGE_TOKENS),
            "encoder_hidden_states": self.stream(probes, TEXT_TOKENS),
            "temb": probes.normal(1, self.width),
        }
        cos, sin = Rotation.of_turns(self.turns(probes, TEXT_TOKENS + IMAGE_TOKENS)[None])
        return self.compare(block, inputs, image_rotary_emb=(cos[0], sin[0]))

    @abstractmethod
    def _run(
        self, text: Tensor, image: Tensor, temb: Tensor, rotation: Rotation | None, mask: Any
    ) -> tuple[Tensor, Tensor]: ...


class FluxDoubleBlock(_FluxBlock):
    original = stock.FluxTransformerBlock

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self._modulators = of_text, of_image = block.norm1_context, block.norm1
        for modulator in self._modulators:
            require_class(modulator, AdaLayerNormZero)
            require(modulator.emb is None, "it embeds class labels")
        self._sides = (
            Side(block.attn, (of_text.norm, block.norm2_context), block.ff_context, is_text=True),
            Side(block.attn, (of_image.norm, block.norm2), block.ff, is_text=False),
        )

    def _run(
        self, text: Tensor, image: Tensor, temb: Tensor, rotation: Rotation | None, mask: Any
    ) -> tuple[Tensor, Tensor]:
        def stream(values: Tensor, modulator: Any, tokens: slice) -> Stream:
            own = rotation and Rotation(rotation.cos[:, tokens], rotation.sin[:, tokens])
            return Stream(values, _modulation(modulator, temb), own)

        streams = (
            stream(text, self._modulators[0], slice(text.shape[1])),
            stream(image, self._modulators[1], slice(text.shape[1], None)),
        )
        text, image = run_two_streams(self.attention, self._sides, streams, mask)
        return clipped(text), image


class FluxSingleBlock(_FluxBlock):
    original = stock.FluxSingleTransformerBlock

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        attention = block.attn
        require_class(block.norm, AdaLayerNormZeroSingle)
        require_class(block.act_mlp, nn.GELU)
        require_tanh(block.act_mlp)
        self._modulator, self._norm = block.norm, Norm(block.norm.norm)
        self._head_norms = HeadNorms(attention.norm_q, attention.norm_k)
        self._in = Projection(attention.to_q, attention.to_k, attention.to_v, block.proj_mlp)
        self._out = Projection(block.proj_out)

    def _run(
        self, text: Tensor, image: Tensor, temb: Tensor, rotation: Rotation | None, mask: Any
    ) -> tuple[Tensor, Tensor]:
        input = as_rows(_joined(text, image))
        shift, scale, gate = _modulation(self._modulator, temb).chunk(3, dim=-1)
        _, tokens = self._norm(input, scale=scale, shift=shift, quantize=self._in.quantize)
        query, key, value, inner = self._in(tokens, self.dtype)
        self.attention.rotate((query, key), self._head_norms, rotation)
        attended = self.attention(query, key, value, mask)
        tokens = ops.activate(inner, "gelu_tanh", prefix=attended, quantize=self._out.quantize)
        del query, key, value, inner, attended
        output = clipped(self._out.added_to(input, tokens, gate))
        return output[:, : text.shape[1]], output[:, text.shape[1] :]


def _modulation(modulator: Any, temb: Tensor) -> Tensor:
    modulation: Tensor = modulator.linear(modulator.silu(temb))
    return modulation.unsqueeze(1)


def _joined(text: Tensor, image: Tensor) -> Tensor:
    """Their concatenation. The block before usually left them side by side in one tensor."""
    (batch, length, width), strides = text.shape, text.stride()
    follows = image.storage_offset() == text.storage_offset() + length * strides[1]
    if follows and image.stride() == strides and image.untyped_storage() is text.untyped_storage():
        return text.as_strided((batch, length + image.shape[1], width), strides)
    return torch.cat([text, image], dim=1)
