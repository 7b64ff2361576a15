"""A candidate that the gate makes itself, by quantizing the reference."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from narrowbit._calibration import Progress
from narrowbit._nn import Scheme
from narrowbit._nn.census import scheme_name
from narrowbit._plan import Plan
from narrowbit._quality.twins import copy_sharing
from narrowbit._quantize import quantize_with_report, request


@dataclass(frozen=True)
class Quantization:
    """How to make the candidate that `narrowbit quantize` would write."""

    scheme: Scheme | Plan
    calibration: Any
    text: str | None
    choices: dict[str, Any]  # further keywords of `quantize`

    @classmethod
    def checked(cls, scheme: str | Plan, calibration: Any, choices: dict[str, Any]) -> Self:
        if isinstance(scheme, Plan) and calibration is None:
            calibration = scheme.inputs
        is_named = isinstance(calibration, str | None)
        name = calibration if is_named else "self"
        checked: Scheme | Plan
        if isinstance(scheme, Plan):
            checked, name = request.checked_plan(scheme, name)
            calibration = name if is_named else calibration
        else:
            checked = request.checked_scheme(scheme, name)
        return cls(checked, calibration, request.calibration_text(name), choices)

    def apply(self, reference: Any, tokenizer: Any, progress: Progress) -> tuple[Any, str]:
        """The candidate, and the name of its calibration."""
        if scheme_name(reference) is not None:
            raise ValueError("the reference is quantized already; start from the float model")
        if self.text is not None and tokenizer is None:
            raise ValueError("the reference has no tokenizer, which a calibration file needs")
        name, inputs = "the given inputs", self.calibration
        if inputs is None or isinstance(inputs, str):
            name = inputs or request.default_calibration(reference, self.scheme)
            inputs = request.calibration_inputs(reference, tokenizer, name, self.text)
        candidate = twin_of(reference)
        with request.explaining_failed_inputs():
            quantize_with_report(
                candidate,
                **request.with_inputs(self.scheme, inputs),
                tokenizer=tokenizer,
                progress=progress,
                **self.choices,
            )
        return candidate, name


def twin_of(model: nn.Module) -> nn.Module:
    """A copy that shares the memory of the matrices, which quantizing replaces but never writes."""
    shared = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False)
        for weight in model.parameters()
        if type(weight) is nn.Parameter and weight.dim() > 1
    }
    return copy_sharing(model, "the reference", shared)
