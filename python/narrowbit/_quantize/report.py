"""What `quantize` did to a model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from narrowbit._plan import Plan
from narrowbit._selection.listing import abridged, by_reason


@dataclass(frozen=True)
class QuantizationReport:
    scheme: str  # or "plan"
    quantized: dict[str, str]  # layer -> the scheme that it got
    quantized_weights: int
    scheme_weights: dict[str, int]  # how many of them each scheme got
    total_weights: int  # every parameter of the model, embeddings and norms included
    kept_float: dict[str, str]  # layer -> why
    calibration_inputs: int
    weight_only: list[str]  # outlier layers, whose inputs stay float
    weight_only_weights: int
    smoothed: dict[str, float]  # layer -> alpha
    compensated: list[str]  # layers rounded with error compensation
    unreached: list[str]  # layers that no calibration input ran
    attention: str | None
    attention_blocks: list[str]  # those that a plan switched
    plan: Plan | None  # with the calibration that was really used

    def summary(self) -> list[str]:
        """A few lines for a person to read."""
        lines = self._scheme_lines()
        lines += self.float_lines().values()
        if self.calibration_inputs and not self.smoothed:
            lines.append(f"Calibrated on {self.calibration_inputs} input(s), without smoothing")
        elif self.calibration_inputs:
            lines.append(
                f"Smoothed {_count(self.smoothed)} "
                f"after {self.calibration_inputs} calibration input(s)"
            )
        if self.compensated:
            lines.append(f"Rounded {_count(self.compensated)} with error compensation")
        if self.weight_only:
            share = self.weight_only_weights / self.quantized_weights
            lines.append(
                f"Left {_count(self.weight_only)} with outliers weight-only, "
                f"{share:.1%} of the quantized weights: {abridged(self.weight_only)}"
            )
        if self.unreached:
            lines.append(
                f"Calibration never ran {_count(self.unreached)}: {abridged(self.unreached)}"
            )
        if self.attention:
            where = f" in {abridged(self.attention_blocks)}" if self.attention_blocks else ""
            lines.append(f"Switched attention to {self.attention}{where}, wherever that is faster")
        return lines

    def _scheme_lines(self) -> list[str]:
        how = "by the plan" if self.plan else f"to {self.scheme}"
        share = self.quantized_weights / self.total_weights
        lines = [f"Quantized {_count(self.quantized)} {how}: {share:.1%} of the weights"]
        for scheme, names in by_reason(self.quantized).items():
            if self.plan:
                share = self.scheme_weights[scheme] / self.total_weights
                lines.append(f"Gave {_count(names)} {scheme}: {share:.1%} of the weights")
            elif scheme != self.scheme and names[0] not in self.weight_only:
                lines.append(f"Fitted {_count(names)} to {scheme}: {abridged(names)}")
        return lines

    def float_lines(self) -> dict[str, str]:
        """The summary's line for each reason to stay float."""
        return {
            why: f"Kept {_count(names)} float ({why}): {abridged(names)}"
            for why, names in by_reason(self.kept_float).items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Every field, ready for JSON."""
        share = self.quantized_weights / self.total_weights
        plan = self.plan and self.plan.to_dict()
        return {**dataclasses.asdict(self), "plan": plan, "quantized_share": share}


def _count(layers: dict[str, Any] | list[str]) -> str:
    return "1 layer" if len(layers) == 1 else f"{len(layers)} layers"
