"""Calls a diffusers pipeline, so that the same prompt and seed give the same noise every time."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from narrowbit._calibration.channel_flow import tensors_in
from narrowbit._diffusion import denoisers

_CALL_NAMES = {
    "width": "width",
    "height": "height",
    "steps": "num_inference_steps",
    "frames": "num_frames",
}
_RESERVED = ("prompt", "class_labels", "generator", "output_type", "return_dict")


@dataclass(frozen=True)
class RenderSettings:
    """None leaves a choice to the pipeline. `options` are further keywords of its call."""

    width: int | None = None
    height: int | None = None
    steps: int | None = None
    frames: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


def call_parameters(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    """The keywords that a pipeline, or its class, names. Some swallow any other in silence."""
    parameters = inspect.signature(pipeline.__call__).parameters
    return {name: each for name, each in parameters.items() if each.kind != each.VAR_KEYWORD}


def makes_clips(pipeline: Any) -> bool:
    return not {"num_frames", "video_length"}.isdisjoint(call_parameters(pipeline))


def prompt_keyword(pipeline: Any, settings: RenderSettings) -> str | None:
    """Where the prompt goes. None if there is none, or the options hold it already encoded."""
    if "prompt_embeds" in settings.options:
        return None
    parameters = call_parameters(pipeline)
    return next((name for name in ("prompt", "class_labels") if name in parameters), None)


def call_arguments(
    pipeline: Any, prompt: str, seed: int, settings: RenderSettings
) -> dict[str, Any]:
    kind, parameters = type(pipeline).__name__, call_parameters(pipeline)
    if not 0 <= seed < 2**64:
        raise ValueError(f"the seed is {seed}, but needs to be from 0 to 2^64 - 1")
    # On the CPU, since each kind of device draws other numbers from a seed.
    arguments = {"generator": torch.Generator().manual_seed(seed), "output_type": "np"}
    arguments |= _conditioning(pipeline, prompt, settings)
    for name, keyword in _CALL_NAMES.items():
        if (value := getattr(settings, name)) is not None:
            if keyword not in parameters:
                raise ValueError(f"{name} is {value}, but {kind} has no such setting")
            arguments[keyword] = value
    for name, value in settings.options.items():
        if name not in parameters:
            known = ", ".join(other for other in parameters if other not in _RESERVED)
            raise ValueError(f"{kind} has no option {name!r}; it has {known}")
        if name in arguments or name in _RESERVED:
            raise ValueError(f"option {name!r} cannot be given, as narrowbit sets it")
        # A pipeline may work in place on its `latents`, and the next call needs them too.
        arguments[name] = value.clone() if isinstance(value, Tensor) else value
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ValueError(f"{kind} needs the option {name!r}")
    return arguments


def _conditioning(pipeline: Any, prompt: str, settings: RenderSettings) -> dict[str, Any]:
    keyword = prompt_keyword(pipeline, settings)
    if keyword == "prompt":
        return {keyword: prompt}
    if keyword is None:
        if prompt:
            raise ValueError(f"{type(pipeline).__name__} takes no prompt, but got {prompt!r}")
        return {}
    labels = getattr(pipeline, "labels", {})
    if prompt not in labels and not prompt.isdecimal():
        raise ValueError(
            f"{type(pipeline).__name__} draws classes, so a prompt needs to be one of its labels "
            f"or a class number, not {prompt!r}"
        )
    return {keyword: [labels[prompt] if prompt in labels else int(prompt)]}


def render(
    pipeline: Any,
    prompt: str,
    seed: int,
    settings: RenderSettings | None = None,
) -> NDArray[np.float32]:
    """A picture [height, width, 3] or a clip [frames, height, width, 3], in [0, 1].

    It is all NaN if a denoiser returned NaN or inf, which a clamp or a cast further on could turn
    into a plausible colour.
    """
    kind = type(pipeline).__name__
    arguments = call_arguments(pipeline, prompt, seed, settings or RenderSettings())
    with (
        _watching(pipeline) as finite,
        without_progress_bar(pipeline),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(seed)  # a few pipelines draw from this one too
        batch = np.asarray(pipeline(**arguments)[0])
    if batch.ndim != (5 if makes_clips(pipeline) else 4) or batch.shape[-1] not in (1, 3):
        raise ValueError(f"{kind} returned shape {list(batch.shape)}, not RGB pictures or clips")
    if len(batch) != 1:
        raise ValueError(f"{kind} made {len(batch)} outputs for one prompt; use more seeds instead")
    frames = np.broadcast_to(batch[0], (*batch.shape[1:-1], 3)).astype(np.float32)
    if not all(finite):
        frames.fill(np.nan)
    return frames


@contextlib.contextmanager
def _watching(pipeline: Any) -> Iterator[list[Tensor]]:
    """Whether each output of a denoiser was finite, as tensors, so that no step waits for a GPU."""
    finite: list[Tensor] = []

    def watch(module: nn.Module, arguments: Any, output: Any) -> None:
        finite.extend(tensor.isfinite().all() for tensor in tensors_in(output))

    with contextlib.ExitStack() as hooks:
        for denoiser in denoisers(pipeline).values():
            hooks.enter_context(denoiser.register_forward_hook(watch))
        yield finite


@contextlib.contextmanager
def without_progress_bar(pipeline: Any) -> Iterator[None]:
    previous = getattr(pipeline, "_progress_bar_config", {})
    pipeline.set_progress_bar_config(disable=True)
    try:
        yield
    finally:
        pipeline.set_progress_bar_config(**previous)
