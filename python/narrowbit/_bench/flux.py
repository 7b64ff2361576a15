"""One step of FLUX.1-dev's transformer alone, with random weights."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from narrowbit._api import optimize
from narrowbit._attention.diffusion import switch
from narrowbit._bench.linear import relative_error
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import time_eagerly
from narrowbit._nn.schemes import Scheme
from narrowbit._quality.costs import Meter
from narrowbit._quantize import quantize_with_report
from narrowbit.ops._arguments import dtype_name

# An H100 slows by some 4% about a second into a run of steps, and a picture takes longer than that.
_SETTLING_SECONDS = 2.0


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
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    size: Size,
    schemes: Sequence[Scheme],
    compiled: Literal["yes", "no", "only"] = "yes",
) -> Iterator[Table]:
    for dtype in dtypes:
        work = _Workload(size, dtype, device)
        with torch.no_grad():
            steps = _baselines(work, compiled != "no")
            eager, fastest = steps[0], min(steps, key=lambda step: step.milliseconds)
            for scheme in schemes if compiled != "only" else ():
                steps += _quantized(work, scheme, attention=False)
                steps += _quantized(work, scheme, attention=True)
        title = (
            f"{size.name}, one step at {size.pixels} x {size.pixels}, with random weights: "
            f"speed against {fastest.name}"
        )
        yield Table(title, [_row(step, eager, fastest) for step in steps])


@dataclass(frozen=True)
class _Step:
    name: str
    milliseconds: float
    extra_seconds: float | None  # from the start of preparing to the first result, less a warm call
    weight_bytes: int
    peak_bytes: int | None
    output: Tensor
    share: float = 0.0  # of the weights that are quantized
    unoptimized: "_Step | None" = None


@dataclass(frozen=True)
class _Workload:
    size: Size
    dtype: torch.dtype
    device: torch.device

    def model(self) -> Any:
        gc.collect()  # the last one
        return _transformer(self.size, self.dtype, self.device)

    def measure(
        self, name: str, model: nn.Module, prepare: Callable[[Any], object] | None = None
    ) -> _Step:
        """The peak covers `prepare`, and the first call as well as a warm one."""
        inputs = _inputs(model, self.size, self.dtype, self.device)
        gc.collect()
        meter = Meter([model], self.device)
        with meter.measuring():
            if prepare is not None:
                prepare(model)
            model(**inputs)
        first_seconds = meter.seconds
        settled = time.perf_counter() + _SETTLING_SECONDS
        while self.device.type == "cuda" and time.perf_counter() < settled:
            model(**inputs)
            torch.cuda.synchronize(self.device)
        milliseconds = time_eagerly(lambda _: model(**inputs), 1, self.device) / 1e3
        with meter.measuring():
            output = model(**inputs).sample
        extra = None if prepare is None else first_seconds - milliseconds / 1e3
        cost = meter.cost()
        return _Step(name, milliseconds, extra, cost.weight_bytes or 0, cost.peak_bytes, output)


def _baselines(work: _Workload, with_compiled: bool) -> list[_Step]:
    model, name = work.model(), dtype_name(work.dtype)
    steps = [work.measure(name, model)]
    if with_compiled:
        steps.append(work.measure(f"{name}, compiled blocks", model, _compile_blocks))
        torch.compiler.reset()
    return steps


def _compile_blocks(model: Any) -> None:
    model.compile_repeated_blocks(fullgraph=True, dynamic=False)


def _quantized(work: _Workload, scheme: Scheme, attention: bool) -> list[_Step]:
    model, name = work.model(), scheme.name
    report = quantize_with_report(model, scheme)
    share = report.quantized_weights / report.total_weights
    if attention:
        switch(model)
        name += ", int8 attention"
    plain = replace(work.measure(name, model), share=share)
    fused = work.measure(f"{name}, optimized", model, optimize)
    return [plain, replace(fused, share=share, unoptimized=plain)]


def _row(step: _Step, eager: _Step, fastest: _Step) -> dict[str, Cell]:
    row: dict[str, Cell] = {
        "model": step.name,
        "% quantized": 100 * step.share,
        "ms": step.milliseconds,
        "x faster": fastest.milliseconds / step.milliseconds,
        "first call, extra s": "-" if step.extra_seconds is None else step.extra_seconds,
        "weights GB": step.weight_bytes / 1e9,
    }
    if step.peak_bytes and eager.peak_bytes:
        saving = 1 - step.peak_bytes / eager.peak_bytes
        row |= {"peak GB": step.peak_bytes / 1e9, "% less peak": 100 * saving}
    plain = step.unoptimized
    return row | {
        "relative error": relative_error(step.output, eager.output),
        "against unoptimized": relative_error(step.output, plain.output) if plain else "-",
    }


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
