"""Wan's block: attention among the video's tokens, attention to the prompt, and a network."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._optimize.diffusion.attention import Attention, Rotation, is_table, output_projection
from narrowbit._optimize.diffusion.base import IMAGE_TOKENS, TEXT_TOKENS, DiffusionBlock, as_rows
from narrowbit._optimize.diffusion.parts import GeluNetwork, Norm
from narrowbit._optimize.matching import require
from narrowbit._optimize.projection import Input, Projection

# In an image-to-video model, what comes before this many tokens of the prompt is the image.
_PROMPT_TOKENS = 512


class WanBlock(DiffusionBlock):
    original = stock.WanTransformerBlock

    def __init__(self, block: Any) -> None:
        module = block.attn1
        attention = Attention(module, stock.WanAttention, stock.WanAttnProcessor)
        # These norms span all heads.
        self._query_norm, self._key_norm = Norm(module.norm_q), Norm(module.norm_k)
        super().__init__(block, attention, self._query_norm.weight)
        require(module.add_k_proj is None, "its self-attention has added keys")
        self._qkv = Projection(module.to_q, module.to_k, module.to_v)
        self._out = output_projection(module)
        self._first_norm, self._last_norm = Norm(block.norm1), Norm(block.norm3)
        self._cross = _CrossAttention(block.norm2, block.attn2)
        self._network = GeluNetwork(block.ffn)

    def forward(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: Any,
    ) -> Any:
        x, prompt = hidden_states, encoder_hidden_states
        if not (self.takes(x, prompt) and self._cross.takes(prompt)):
            return NotImplemented
        # Wan 2.2's small model has a timestep for each token.
        shapes = [(n, *tokens, 6, self.width) for n in (1, len(x)) for tokens in ((), x.shape[1:2])]
        table = 1, x.shape[1], 1, self.attention.head_size
        if not is_table(temb, x, *shapes) or rotary_emb is None:
            return NotImplemented
        cos, sin = rotary_emb
        if not (is_table(cos, x, table) and is_table(sin, x, table)):
            return NotImplemented
        rotation = Rotation.of_pairs(torch.stack([cos[:, :, 0, 0::2], sin[:, :, 0, 1::2]]))
        modulation = block.scale_shift_table + temb.float()
        if modulation.dim() == 3:
            modulation = modulation.unsqueeze(1)
        shift, scale, gate, last_shift, last_scale, last_gate = modulation.contiguous().unbind(2)

        x = as_rows(x)
        _, tokens = self._first_norm(x, scale=scale, shift=shift, quantize=self._qkv.quantize)
        x = self._out.added_to(x, self._attend(tokens, rotation), gate)
        x = self._cross.added_to(x, prompt)
        network = self._network
        _, tokens = self._last_norm(
            x, scale=last_scale, shift=last_shift, quantize=network.quantize
        )
        return network.added_to(x, tokens, last_gate)

    def verify(self, block: Any) -> float:
        probes = self.probes()
        prompt_tokens = TEXT_TOKENS + (_PROMPT_TOKENS if self._cross.has_image else 0)
        inputs = {
            "hidden_states": self.stream(probes, IMAGE_TOKENS),
            "encoder_hidden_states": probes.normal(1, prompt_tokens, self.width),
            "temb": probes.normal(1, 6, self.width),
        }
        cos, sin = Rotation.of_turns(self.turns(probes, IMAGE_TOKENS).unsqueeze(0))
        return self.compare(block, inputs, rotary_emb=(cos.unsqueeze(2), sin.unsqueeze(2)))

    def _attend(self, tokens: Input, rotation: Rotation) -> Input:
        query, key, value = self._qkv(tokens, self.dtype)
        query, key = self._query_norm.floats(query), self._key_norm.floats(key)
        self.attention.rotate((query, key), None, rotation)
        return self._out.prepared(self.attention(query, key, value, None))


class _CrossAttention:
    def __init__(self, norm: Any, module: Any) -> None:
        self._norm = None if type(norm) is nn.Identity else Norm(norm)
        self._attention = Attention(module, stock.WanAttention, stock.WanAttnProcessor)
        self._query, self._query_norm = Projection(module.to_q), Norm(module.norm_q)
        self._out = output_projection(module)
        self._of_text = Projection(module.to_k, module.to_v), Norm(module.norm_k)
        self.has_image = module.add_k_proj is not None
        if self.has_image:
            projection = Projection(module.add_k_proj, module.add_v_proj)
            self._of_image = projection, Norm(module.norm_added_k)

    def takes(self, prompt: Tensor) -> bool:
        return not self.has_image or prompt.shape[1] > _PROMPT_TOKENS

    def added_to(self, x: Tensor, prompt: Tensor) -> Tensor:
        if self._norm is None:
            tokens = self._query.prepared(x)
        else:
            _, tokens = self._norm(x, quantize=self._query.quantize)
        query = self._query_norm.floats(self._query(tokens, x.dtype)[0])
        if self.has_image:
            attended = ops.add_gated(
                self._attend(query, prompt[:, -_PROMPT_TOKENS:], *self._of_text),
                self._attend(query, prompt[:, :-_PROMPT_TOKENS], *self._of_image),
            )
        else:
            attended = self._attend(query, prompt, *self._of_text)
        return self._out.added_to(x, self._out.prepared(attended))

    def _attend(self, query: Tensor, source: Tensor, projection: Projection, norm: Norm) -> Tensor:
        key, value = projection.of_floats(source)
        return self._attention(query, norm.floats(key), value, None)
