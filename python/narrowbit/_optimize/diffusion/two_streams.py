"""The block of FLUX and Qwen-Image in which text and image have their own weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from narrowbit._optimize.diffusion.attention import (
    Attention,
    HeadNorms,
    Rotation,
    output_projection,
)
from narrowbit._optimize.diffusion.base import as_rows
from narrowbit._optimize.diffusion.parts import GeluNetwork, Norm
from narrowbit._optimize.projection import Projection


@dataclass(frozen=True)
class Stream:
    values: Tensor
    # Shift, scale and gate for attention, then for the network: [batch or 1, tokens or 1, 6 widths]
    modulation: Tensor
    rotation: Rotation | None


class Side:
    """The weights of one stream."""

    def __init__(self, attention: Any, norms: tuple[Any, Any], network: Any, is_text: bool) -> None:
        if is_text:
            self.qkv = Projection(attention.add_q_proj, attention.add_k_proj, attention.add_v_proj)
            self.head_norms = HeadNorms(attention.norm_added_q, attention.norm_added_k)
            self.out = Projection(attention.to_add_out)
        else:
            self.qkv = Projection(attention.to_q, attention.to_k, attention.to_v)
            self.head_norms = HeadNorms(attention.norm_q, attention.norm_k)
            self.out = output_projection(attention)
        self.first_norm, self.second_norm = map(Norm, norms)
        self.network = GeluNetwork(network)


def run_two_streams(
    attention: Attention,
    sides: tuple[Side, Side],
    streams: tuple[Stream, Stream],
    mask: Tensor | None,
) -> list[Tensor]:
    """The text comes first, in the arguments, in the joint sequence and in the result."""
    inputs = [as_rows(stream.values) for stream in streams]
    modulations = [stream.modulation.chunk(6, dim=-1) for stream in streams]
    lengths, dtype = [input.shape[1] for input in inputs], inputs[0].dtype

    # Each stream's heads are written straight to their place in the joint sequence.
    joint = inputs[0].new_empty(3, inputs[0].shape[0], sum(lengths), attention.width)
    for index, place in enumerate(joint.split_with_sizes(lengths, dim=2)):
        side, (shift, scale) = sides[index], modulations[index][:2]
        _, tokens = side.first_norm(
            inputs[index], scale=scale, shift=shift, quantize=side.qkv.quantize
        )
        rotation = streams[index].rotation
        attention.rotate(side.qkv(tokens, dtype), side.head_norms, rotation, place.unbind())
    attended = attention(joint[0], joint[1], joint[2], mask).split_with_sizes(lengths, dim=1)
    del joint, place

    outputs = []
    for side, input, own, modulation in zip(sides, inputs, attended, modulations, strict=True):
        gate, shift, scale, last_gate = modulation[2:]
        x = side.out.added_to(input, side.out.prepared(own), gate)
        _, tokens = side.second_norm(x, scale=scale, shift=shift, quantize=side.network.quantize)
        outputs.append(side.network.added_to(x, tokens, last_gate))
    return outputs
