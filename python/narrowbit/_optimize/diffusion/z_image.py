"""Z-Image's block, which also normalizes the output of each branch."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models import attention_processor
from diffusers.models.transformers import transformer_z_image as stock
from torch import Tensor

from narrowbit import ops
from narrowbit._optimize.diffusion.attention import (
    Attention,
    HeadNorms,
    Rotation,
    is_table,
    output_projection,
)
from narrowbit._optimize.diffusion.base import IMAGE_TOKENS, DiffusionBlock, as_rows
from narrowbit._optimize.diffusion.parts import Norm, require_class
from narrowbit._optimize.projection import Input, Projection


class ZImageBlock(DiffusionBlock):
    original = stock.ZImageTransformerBlock

    def __init__(self, block: Any) -> None:
        module, network = block.attention, block.feed_forward
        processor = stock.ZSingleStreamAttnProcessor
        attention = Attention(module, attention_processor.Attention, processor)
        self._before_attention = Norm(block.attention_norm1)
        super().__init__(block, attention, self._before_attention.weight)
        require_class(network, stock.FeedForward)
        self._after_attention = Norm(block.attention_norm2)
        self._before_network, self._after_network = Norm(block.ffn_norm1), Norm(block.ffn_norm2)
        has_norms = module.norm_q is not None or module.norm_k is not None
        self._head_norms = HeadNorms(module.norm_q, module.norm_k) if has_norms else None
        self._qkv = Projection(module.to_q, module.to_k, module.to_v)
        self._out = output_projection(module)
        self._gate_up, self._down = Projection(network.w1, network.w3), Projection(network.w2)

    def forward(
        self,
        block: Any,
        x: Tensor,
        attn_mask: Tensor | None,
        freqs_cis: Any,
        adaln_input: Any = None,
        noise_mask: Tensor | None = None,
        adaln_noisy: Any = None,
        adaln_clean: Any = None,
    ) -> Any:
        if not self.takes(x):
            return NotImplemented
        batch, length, pairs = x.shape[0], x.shape[1], self.attention.head_size // 2
        if not is_table(freqs_cis, x, (1, length, pairs), (batch, length, pairs), turns=True):
            return NotImplemented
        modulation: Sequence[Tensor | None] = [None] * 4
        if block.modulation:
            conditions = [adaln_input] if noise_mask is None else [adaln_noisy, adaln_clean]
            if not all(self.modulates(condition, batch) for condition in conditions):
                return NotImplemented
            modulation = _modulation(block, conditions, noise_mask)
        if attn_mask is not None and attn_mask.dim() == 2:
            attn_mask = attn_mask[:, None, None]

        x, (first_scale, gate, scale, last_gate) = as_rows(x), modulation
        _, tokens = self._before_attention(x, scale=first_scale, quantize=self._qkv.quantize)
        branch = self._attend(tokens, Rotation.of_turns(freqs_cis), attn_mask)
        x, tokens = self._before_network(
            x, branch=branch, gate=gate, scale=scale, quantize=self._gate_up.quantize
        )
        return ops.add_gated(x, self._network(tokens), last_gate)

    def verify(self, block: Any) -> float:
        probes = self.probes()
        inputs = {"x": self.stream(probes, IMAGE_TOKENS)}
        if block.modulation:
            inputs["adaln_input"] = probes.normal(1, min(self.width, stock.ADALN_EMBED_DIM))
        turns = self.turns(probes, IMAGE_TOKENS).unsqueeze(0)
        return self.compare(block, inputs, attn_mask=None, freqs_cis=turns)

    def _attend(self, tokens: Input, rotation: Rotation, mask: Tensor | None) -> Tensor:
        query, key, value = self._qkv(tokens, self.dtype)
        self.attention.rotate((query, key), self._head_norms, rotation)
        (output,) = self._out.of_floats(self.attention(query, key, value, mask))
        return self._after_attention.floats(output)

    def _network(self, tokens: Input) -> Tensor:
        gate, up = self._gate_up(tokens, self.dtype)
        inner = ops.activate(gate, "silu", times=up, quantize=self._down.quantize)
        del gate, up
        return self._after_network.floats(self._down(inner, self.dtype)[0])


def _modulation(block: Any, conditions: list[Tensor], noise_mask: Tensor | None) -> list[Tensor]:
    """A scale and a gate for each branch. With a mask, each token takes one of two conditions."""
    choices = [block.adaLN_modulation(condition).unsqueeze(1) for condition in conditions]
    chosen = choices[0]
    if noise_mask is not None:
        chosen = torch.where(noise_mask.unsqueeze(-1) == 1, chosen, choices[1])
    first_scale, gate, scale, last_gate = chosen.chunk(4, dim=-1)
    return [first_scale, gate.tanh(), scale, last_gate.tanh()]
