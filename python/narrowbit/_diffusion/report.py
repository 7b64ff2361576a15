"""What `quantize` did to a pipeline."""

from dataclasses import dataclass

from narrowbit._quantize import QuantizationReport


@dataclass(frozen=True)
class Share:
    quantized_weights: int
    total_weights: int

    def __str__(self) -> str:
        if not self.quantized_weights:
            return f"{self.total_weights:,} weights, all float"
        share = self.quantized_weights / self.total_weights
        return f"{self.total_weights:,} weights, {share:.1%} quantized"


@dataclass(frozen=True)
class PipelineReport(QuantizationReport):
    """Layers' names start with their component's. `total_weights` is the whole pipeline's."""

    components: dict[str, Share]

    def summary(self) -> list[str]:
        first, *rest = super().summary()
        return [first, *(f"  {name}: {share}" for name, share in self.components.items()), *rest]
