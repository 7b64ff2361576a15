"""Llama, Mistral, Qwen2, Qwen3 and SmolLM: fused layers, and a fast loop behind `generate`."""

from typing import Any

import torch
from torch import nn

from narrowbit._optimize.block import fuse
from narrowbit._optimize.llama import generation  # noqa: F401  (puts its loop in place)
from narrowbit._optimize.llama.architectures import is_known
from narrowbit._optimize.llama.layer import FusedLayer
from narrowbit._optimize.llama.stack import StackForward, keeping_tokens_hook, stack_forward
from narrowbit._optimize.matching import MismatchError, has_hooks, has_own_forward, require
from narrowbit._optimize.report import Report
from narrowbit.ops._arguments import dtype_name


def optimize(model: nn.Module, cache_dtype: torch.dtype | None) -> Report:
    stacks = {name: part for name, part in model.named_modules() if is_known(part, "Model")}
    for stack in stacks.values():
        _check_cache_dtype(stack, cache_dtype)
    is_fp8 = cache_dtype == torch.float8_e4m3fn
    report = Report()
    for name, stack in stacks.items():
        report.add(_optimize(stack, cache_dtype if is_fp8 else None), f"{name}." if name else "")
    for part in model.modules():
        is_headed = is_known(part, "ForCausalLM") and stack_forward(part.model) is not None
        if is_headed and keeping_tokens_hook not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(keeping_tokens_hook, with_kwargs=True)
    return report


def _check_cache_dtype(stack: Any, cache_dtype: torch.dtype | None) -> None:
    if cache_dtype not in (None, torch.float8_e4m3fn, stack.dtype):
        raise ValueError(
            f"optimize: `cache_dtype` is {dtype_name(cache_dtype)}, "
            f"but needs to be float8_e4m3fn or the model's {dtype_name(stack.dtype)}"
        )


def _optimize(stack: Any, cache_dtype: torch.dtype | None) -> Report:
    report = Report()
    is_free = stack_forward(stack) is not None or not has_own_forward(stack)
    for index, layer in enumerate(stack.layers):
        try:
            require(is_free, "the model has a hook or its own forward")
            require(not has_hooks(layer), "it has a hook")
            fuse(layer, FusedLayer)
            report.fused.append(f"layers.{index}")
        except MismatchError as why:
            report.left[f"layers.{index}"] = str(why)
    if report.fused:
        vars(stack)["forward"] = StackForward(stack, cache_dtype)
    if report.fused and report.left:
        report.notes.append("generate uses transformers' loop while any layer is unfused")
    return report
