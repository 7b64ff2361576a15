"""Offers a model to each family of architectures, and accounts for the blocks that none takes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from narrowbit._diffusion import denoisers, is_pipeline
from narrowbit._nn.compiled import uncompiled
from narrowbit._optimize.block import FusedForward, fused_forward
from narrowbit._optimize.matching import IS_SUSPENDED
from narrowbit._optimize.report import Report
from narrowbit.ops._arguments import FLOAT_DTYPES, choice

_CACHE_DTYPES = (None, torch.float8_e4m3fn, *FLOAT_DTYPES)


def optimize_with_report(model: Any, *, cache_dtype: torch.dtype | None = None) -> Report:
    """`narrowbit.optimize`, but it logs nothing."""
    choice("optimize", "cache_dtype", cache_dtype, _CACHE_DTYPES)
    report = Report()
    for prefix, part in _models(model).items():
        report.add(_optimize(part, cache_dtype), prefix)
    if report.fused:
        torch.cuda.empty_cache()  # merged layers do not fit in the memory that their parts left
    return report


def is_optimized(model: Any) -> bool:
    return bool(_fused_forwards(model))


@contextlib.contextmanager
def unfused(model: Any) -> Iterator[None]:
    """For studying the original's operations, and for replacing layers, which are then let go."""
    token = IS_SUSPENDED.set(True)
    try:
        yield
    finally:
        IS_SUSPENDED.reset(token)
    for forward in _fused_forwards(model):
        forward.release()


def _fused_forwards(model: Any) -> list[FusedForward]:
    modules = (module for part in _models(model).values() for module in part.modules())
    return [forward for forward in map(fused_forward, modules) if forward is not None]


def _models(model: Any) -> dict[str, nn.Module]:
    if is_pipeline(model):
        return {f"{name}.": part for name, part in denoisers(model).items()}
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"optimize: `model` is a {type(model).__name__}, "
            "but needs to be a torch.nn.Module or a diffusers pipeline"
        )
    return {"": uncompiled(model)}


def _optimize(model: nn.Module, cache_dtype: torch.dtype | None) -> Report:
    report = Report()
    # Importing a family's library takes seconds, so only a model with its classes pays for that.
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    libraries = {kind.__module__.partition(".")[0] for kind in kinds}
    if "transformers" in libraries:
        from narrowbit._optimize import llama

        report.add(llama.optimize(model, cache_dtype))
    if cache_dtype is not None and not report.fused:
        why = "".join(f" ({why})" for why in list(report.left.values())[:1])
        raise ValueError(
            f"optimize: `cache_dtype` needs a language model whose blocks can be fused, "
            f"but {type(model).__name__} has none{why}"
        )
    if "diffusers" in libraries:
        from narrowbit._optimize import diffusion

        report.add(diffusion.optimize(model))
    known = {*report.fused, *report.left}
    for name, block in _repeated_blocks(model).items():
        if name not in known:
            report.left[name] = f"{type(block).__name__} has no fused form"
    return report


def _repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of lists that transformers or diffusers itself calls blocks."""
    kinds = {
        kind
        for module in model.modules()
        for listing in ("_no_split_modules", "_repeated_blocks")
        for kind in getattr(module, listing, None) or ()
    }
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in kinds and name.rpartition(".")[2].isdigit()
    }
