"""One step of FLUX.1-dev's transformer alone, in eager mode and with random weights."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from narrowbit._attention.diffusion import switch
from narrowbit._bench.linear import relative_error
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import time_eagerly
from narrowbit._nn.schemes import Scheme
from narrowbit._quality.costs import Meter
from narrowbit._quantize import quantize_with_report
from narrowbit.ops._arguments import dtype_name


@dataclass(frozen=True)
class Size:
    name: str
    pixels: int  # along each side; a token is 16 x 16
    text_tokens: int
    config: dict[str, int]  # where it is not the constructor's default


FLUX_1_DEV = Size("FLUX.1-dev", 1024, 512, {})
SMALL = Size(
    "A small FLUX", 256, 64, {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 4}
)


def tables(
    device: torch.device, dtypes: Sequence[torch.dtype], size: Size, schemes: Sequence[Scheme]
) -> Iterator[Table]:
    for dtype in dtypes:
        title = f"{size.name}, one step at {size.pixels} x {size.pixels}, with random weights"
        yield Table(title, list(_rows(device, dtype, size, schemes)))


def _rows(
    device: torch.device, dtype: torch.dtype, size: Size, schemes: Sequence[Scheme]
) -> Iterator[dict[str, Cell]]:
    model: Any = _transformer(size, dtype, device)
    inputs = _inputs(model, size, dtype, device)
    baseline = _measure(model, inputs, device)
    yield _row(dtype_name(dtype), 0.0, baseline, baseline)
    for scheme in schemes:
        model = model or _transformer(size, dtype, device)
        report = quantize_with_report(model, scheme)
        share = report.quantized_weights / report.total_weights
        yield _row(scheme.name, share, _measure(model, inputs, device), baseline)
        switch(model)
        name = f"{scheme.name}, int8 attention"
        yield _row(name, share, _measure(model, inputs, device), baseline)
        model = None


@dataclass(frozen=True)
class _Step:
    milliseconds: float
    weight_bytes: int
    peak_bytes: int | None
    output: Tensor


def _measure(model: nn.Module, inputs: dict[str, Tensor], device: torch.device) -> _Step:
    gc.collect()
    with torch.no_grad():
        microseconds = time_eagerly(lambda _: model(**inputs), 1, device)
        meter = Meter([model], device)
        with meter.measuring():
            output = model(**inputs).sample
    cost = meter.cost()
    return _Step(microseconds / 1e3, cost.weight_bytes or 0, cost.peak_bytes, output)


def _row(name: str, share: float, step: _Step, baseline: _Step) -> dict[str, Cell]:
    row: dict[str, Cell] = {
        "model": name,
        "% quantized": 100 * share,
        "ms": step.milliseconds,
        "x faster": baseline.milliseconds / step.milliseconds,
        "weights GiB": step.weight_bytes / 2**30,
    }
    if step.peak_bytes and baseline.peak_bytes:
        saving = 1 - step.peak_bytes / baseline.peak_bytes
        row |= {"peak GiB": step.peak_bytes / 2**30, "% less peak": 100 * saving}
    return row | {"relative error": relative_error(step.output, baseline.output)}


def _transformer(size: Size, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Filled where it will run, with the same weights each time."""
    from diffusers import FluxTransformer2DModel

    with torch.device("meta"):
        model: Any = FluxTransformer2DModel(guidance_embeds=True, **size.config)
    nn.Module.to(model, dtype)  # diffusers' own warns of any cast
    model.to_empty(device=device).requires_grad_(False)
    generator = torch.Generator(device).manual_seed(0)
    for name, tensor in model.named_parameters():
        if tensor.dim() == 2:
            tensor.normal_(std=0.5 * tensor.shape[1] ** -0.5, generator=generator)
        else:
            tensor.fill_(0 if name.endswith("bias") else 1)
    return cast(nn.Module, model.eval())


def _inputs(model: Any, size: Size, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    config, side = model.config, torch.arange(size.pixels // 16)
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "hidden_states": (1, len(side) ** 2, config.in_channels),
        "encoder_hidden_states": (1, size.text_tokens, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
    }
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    inputs |= {
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": torch.zeros(size.text_tokens, 3),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
    }
    return {name: tensor.to(device, dtype) for name, tensor in inputs.items()}
