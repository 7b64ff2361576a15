"""Qwen-Image's block."""

from typing import Any

import torch
from diffusers.models import attention_processor
from diffusers.models.transformers import transformer_qwenimage as stock
from torch import Tensor

from narrowbit._optimize.diffusion.attention import Attention, Rotation, is_table
from narrowbit._optimize.diffusion.base import IMAGE_TOKENS, TEXT_TOKENS, DiffusionBlock, clipped
from narrowbit._optimize.diffusion.parts import Norm
from narrowbit._optimize.diffusion.two_streams import Side, Stream, run_two_streams


class QwenImageBlock(DiffusionBlock):
    original = stock.QwenImageTransformerBlock

    def __init__(self, block: Any) -> None:
        module, processor = block.attn, stock.QwenDoubleStreamAttnProcessor2_0
        attention = Attention(module, attention_processor.Attention, processor)
        super().__init__(block, attention, Norm(module.norm_q).weight)
        self._sides = (
            Side(module, (block.txt_norm1, block.txt_norm2), block.txt_mlp, is_text=True),
            Side(module, (block.img_norm1, block.img_norm2), block.img_mlp, is_text=False),
        )

    def forward(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
        modulate_index: Any = None,
    ) -> Any:
        text, image = encoder_hidden_states, hidden_states
        # An editing model's images that are given, and not denoised, have a timestep of 0.
        has_two_timesteps = modulate_index is not None
        if joint_attention_kwargs or has_two_timesteps != bool(block.zero_cond_t):
            return NotImplemented
        first = temb.chunk(2)[0] if has_two_timesteps else temb
        if not self.takes(text, image, condition=first):
            return NotImplemented

        if image_rotary_emb is None:
            return NotImplemented
        rotations = []
        for stream, turns in zip((image, text), image_rotary_emb, strict=True):
            shape = stream.shape[1], self.attention.head_size // 2
            if not is_table(turns, stream, shape, turns=True):
                return NotImplemented
            rotations.append(Rotation.of_turns(turns.unsqueeze(0)))

        of_image = block.img_mod(temb).unsqueeze(1)
        if has_two_timesteps:
            of_image = torch.where(modulate_index.unsqueeze(-1) == 0, *of_image.chunk(2))
        streams = (
            Stream(text, block.txt_mod(first).unsqueeze(1), rotations[1]),
            Stream(image, of_image, rotations[0]),
        )
        mask = encoder_hidden_states_mask
        if mask is not None:
            all_seen = image.new_ones(image.shape[:2], dtype=torch.bool)
            mask = torch.cat([mask, all_seen], dim=1)[:, None, None]
        return tuple(map(clipped, run_two_streams(self.attention, self._sides, streams, mask)))

    def verify(self, block: Any) -> float:
        probes = self.probes()
        inputs = {
            "hidden_states": self.stream(probes, IMAGE_TOKENS),
            "encoder_hidden_states": self.stream(probes, TEXT_TOKENS),
            "temb": probes.normal(2 if block.zero_cond_t else 1, self.width),
        }
        return self.compare(
            block,
            inputs,
            encoder_hidden_states_mask=None,
            image_rotary_emb=(self.turns(probes, IMAGE_TOKENS), self.turns(probes, TEXT_TOKENS)),
            modulate_index=(probes.normal(1, IMAGE_TOKENS) > 0) if block.zero_cond_t else None,
        )
