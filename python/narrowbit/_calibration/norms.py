"""Recognises, by trying it, a module whose parameters can scale each channel of its output."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from narrowbit.ops._arguments import FLOAT_DTYPES


@dataclass(frozen=True)
class Norm:
    """A module that computes `f(input) * (gain_offset + weight) + bias`."""

    module: nn.Module
    gain_offset: float

    def divided(self, factors: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Parameters that divide the output by about `factors`, and the exact factors they give.

        The layers that follow take the exact factors, which cancels the rounding of the gain.
        """
        weight = cast(Tensor, self.module.weight).detach()
        factors = factors.to(weight.device)
        gain = weight.float() + self.gain_offset
        stored = (gain / factors - self.gain_offset).to(weight.dtype)
        exact = torch.where(gain == 0, factors, gain / (stored.float() + self.gain_offset))
        # A gain that overflows or all but vanishes stays as it is.
        usable = (exact / factors - 1).abs() < 0.25
        bias = self.module._parameters.get("bias")
        if bias is not None:
            usable &= (bias / exact).to(bias.dtype).isfinite()
        exact = torch.where(usable, exact, 1.0)
        values = {"weight": torch.where(usable, stored, weight)}
        if bias is not None:
            values["bias"] = (bias.detach() / exact).to(bias.dtype)
        return values, exact


def could_be_norm(module: nn.Module) -> bool:
    own = dict(module.named_parameters())
    return (
        "weight" in own
        and own.keys() <= {"weight", "bias"}
        and not module._modules
        and not (module._forward_hooks or module._forward_pre_hooks)
        and all(
            type(tensor) is nn.Parameter
            and tensor.dim() == 1
            and tensor.shape == own["weight"].shape
            and tensor.dtype in FLOAT_DTYPES
            and not tensor.is_meta
            for tensor in own.values()
        )
    )


def identify_norm(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
) -> Norm | None:
    """Repeats a call that gave `output` with folded parameters, for gains `w` and `1 + w`."""
    weight = cast(Tensor, module.weight)
    if not isinstance(output, Tensor) or output.shape[-1:] != weight.shape:
        return None
    if not output.is_floating_point() or output.numel() == 0:
        return None
    coarsest = max(torch.finfo(dtype).eps for dtype in (weight.dtype, output.dtype))
    misfits: dict[Norm, Tensor] = {}
    for gain_offset in (0.0, 1.0):
        norm = Norm(module, gain_offset)
        values, exact = norm.divided(probe_factors(len(weight)))
        own = module._parameters
        originals = dict(own)
        try:
            own.update(values)  # type: ignore[arg-type]
            trial = module.forward(*args, **kwargs)
        finally:
            own.update(originals)
        # By channel, so that a few huge ones cannot hide the rest.
        errors, sizes = (
            tensor.reshape(-1, len(weight)).abs().amax(0)
            for tensor in (trial * exact - output, output.float())
        )
        misfits[norm] = torch.where(errors == 0, 0.0, errors / (sizes + sizes.median()))
    best, other = sorted(misfits, key=lambda norm: float(misfits[norm].mean()))
    # Both gains fit where `w` is large or the input is zero, and the wrong one would change the
    # model. So the call must rule the other out by more than rounding.
    is_clear = misfits[other].mean() > 2 * misfits[best].mean() + coarsest
    return best if is_clear and (misfits[best] <= 16 * coarsest).all() else None


def probe_factors(channels: int) -> Tensor:
    """2 or 4 at random. Powers of two round nothing, and division cannot overflow."""
    generator = torch.Generator().manual_seed(channels)
    return (2 << torch.randint(2, (channels,), generator=generator, device="cpu")).float()
