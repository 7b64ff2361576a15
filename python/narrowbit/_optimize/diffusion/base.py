"""What the fused diffusion blocks share: which calls they take, and their probes."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from narrowbit._optimize.block import FusedBlock
from narrowbit._optimize.diffusion.attention import Attention
from narrowbit._optimize.matching import require
from narrowbit._optimize.verification import STREAM_SCALE, Probes, verify

# Enough for attention and rotation to matter, and few enough to verify a whole model on a CPU.
IMAGE_TOKENS = 12
TEXT_TOKENS = 4
_ALIGNMENT = 16  # bytes, of each row that the CUDA kernels read


class DiffusionBlock(FusedBlock):
    original: ClassVar[type[nn.Module]]

    def __init__(self, block: Any, attention: Attention, sample: Tensor) -> None:
        """`sample` is one of the block's tensors that has the dtype of its activations."""
        require(type(block).forward is self.original.forward, "its class has its own forward")
        self.attention = attention
        self.width = attention.width
        self.device, self.dtype = sample.device, sample.dtype

    def takes(self, *streams: Any, condition: Any = None) -> bool:
        """For `streams` of [batch, tokens, width], and what modulates them.

        The original may broadcast, promote or refuse anything else.
        """
        for stream in streams:
            if type(stream) is not Tensor or stream.dim() != 3 or stream.numel() == 0:
                return False
            found = stream.shape[0], stream.shape[2], stream.dtype, stream.device
            if found != (streams[0].shape[0], self.width, self.dtype, self.device):
                return False
        return not self.attention.is_parallel() and (
            condition is None or self.modulates(condition, streams[0].shape[0])
        )

    def modulates(self, condition: Any, batch: int) -> bool:
        is_matrix = type(condition) is Tensor and condition.dim() == 2
        return is_matrix and condition.shape[0] in (1, batch) and condition.dtype == self.dtype

    def probes(self) -> Probes:
        return Probes(self.device, self.dtype)

    def stream(self, probes: Probes, tokens: int) -> Tensor:
        return probes.normal(1, tokens, self.width, scale=STREAM_SCALE)

    def turns(self, probes: Probes, tokens: int) -> Tensor:
        """Complex numbers of length 1: one for each token, and each pair of a head's channels."""
        shape = tokens, self.attention.head_size // 2
        angles = probes.normal(*shape, scale=torch.pi, dtype=torch.float32)
        return torch.view_as_complex(torch.stack([angles.cos(), angles.sin()], dim=-1))

    def compare(self, block: Any, inputs: dict[str, Tensor], **fixed: Any) -> float:
        """Verifies with these keywords of the block's forward. Only `inputs` are nudged."""

        def keywords(tensors: tuple[Tensor, ...]) -> dict[str, Any]:
            return dict(zip(inputs, tensors, strict=True)) | fixed

        return verify(
            lambda *tensors: type(block).forward(block, **keywords(tensors)),
            lambda *tensors: self.forward(block, **keywords(tensors)),
            *inputs.values(),
        )


def as_rows(stream: Tensor) -> Tensor:
    """A copy only if the fused operations could not read [batch, tokens, width] as it lies."""
    batch, token, channel = stream.stride()
    offsets = stream.data_ptr() | (batch | token) * stream.element_size()
    if channel == 1 and offsets % _ALIGNMENT == 0:
        return stream
    return stream.clone(memory_format=torch.contiguous_format)


def clipped(stream: Tensor) -> Tensor:
    """In place. FLUX and Qwen-Image turn fp16's infinities into its largest number."""
    if stream.dtype == torch.float16:
        limit = torch.finfo(torch.float16).max
        stream.clip_(-limit, limit)
    return stream
