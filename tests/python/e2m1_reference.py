"""MXFP4 and NVFP4 weights, and a decoder that works from the bits of each format."""

import torch

from narrowbit import ops
from op_reference import FP8

BLOCK_SIZES = {"mxfp4": 32, "nvfp4": 16}


def weight_of(format, codes, scales, global_scale, device):
    shape = (len(codes), 2 * codes.shape[1])
    factor = torch.tensor(global_scale, device=device) if format == "nvfp4" else None
    tensors = codes.to(device), scales.to(device)
    return ops.FourBitTensor(format, shape, *tensors, BLOCK_SIZES[format], global_scale=factor)


def random_weight(format, shape, device, global_scale=0.25):
    """With the default `global_scale`, bf16 holds every value."""
    rows, columns = shape
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    blocks = (rows, columns // BLOCK_SIZES[format])
    if format == "mxfp4":
        scales = torch.randint(123, 129, blocks, dtype=torch.uint8)
    else:
        scales = (torch.randint(1, 16, blocks) / 4).to(FP8)
    return weight_of(format, codes, scales, global_scale, device)


def decode(weight):
    codes = weight.codes.cpu().int()
    codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    exponent, mantissa = codes >> 1 & 3, (codes & 1) / 2
    magnitudes = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    stored = weight.scales.cpu()
    if weight.format == "mxfp4":
        scales = (2 ** (stored.double() - 127)).float().masked_fill(stored == 255, torch.nan)
    else:
        scales = stored.float() * weight.global_scale.cpu()
    values = torch.where(codes > 7, -magnitudes, magnitudes)
    return values * scales.repeat_interleave(weight.block_size, 1)
