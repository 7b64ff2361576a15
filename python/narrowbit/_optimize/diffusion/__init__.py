"""Fused blocks for diffusers' transformers. Importing this imports diffusers."""

from torch import nn

from narrowbit._optimize.block import FusedBlock, fuse
from narrowbit._optimize.diffusion.flux import FluxDoubleBlock, FluxSingleBlock
from narrowbit._optimize.diffusion.qwen_image import QwenImageBlock
from narrowbit._optimize.diffusion.wan import WanBlock
from narrowbit._optimize.diffusion.z_image import ZImageBlock
from narrowbit._optimize.matching import MismatchError
from narrowbit._optimize.report import Report

_FORMS: dict[type[nn.Module], type[FusedBlock]] = {
    form.original: form
    for form in (FluxDoubleBlock, FluxSingleBlock, QwenImageBlock, WanBlock, ZImageBlock)
}


def optimize(model: nn.Module) -> Report:
    report = Report()
    for name, block in model.named_modules():
        form = next((_FORMS[kind] for kind in type(block).__mro__ if kind in _FORMS), None)
        if form is None:
            continue
        try:
            fuse(block, form)
            report.fused.append(name)
        except MismatchError as mismatch:
            report.left[name] = str(mismatch)
    return report
