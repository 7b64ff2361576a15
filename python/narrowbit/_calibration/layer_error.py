"""The output error of one layer under a scheme, measured with the real kernels."""

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._calibration.activations import Activations
from narrowbit._nn import Scheme
from narrowbit._nn.float_layers import dense_weight_of

# Other data exceeds the calibrated range. In FP8, room for that costs only the smallest values.
_FP8_HEADROOM = 2


class LayerTrial:
    """A layer's weight, sample rows and float output, in fp32 on the layer's device."""

    def __init__(self, layer: nn.Module, activations: Activations) -> None:
        self.weight = dense_weight_of(layer).float()
        self.rows = activations.rows.to(self.weight.device, torch.float32)
        self.amax = activations.amax.to(self.weight.device)
        reference = self.rows @ self.weight.T
        # Every token weighs the same: otherwise the few with huge activations would decide alone.
        sizes = reference.norm(dim=1, keepdim=True)
        self._row_weights = torch.where(sizes > 1e-20, 1 / sizes, 0.0)
        self._reference = reference * self._row_weights

    def error(self, scheme: Scheme, factors: Tensor | None = None) -> float:
        """The mean relative squared error, with the input divided by `factors`."""
        rows, weight = self.rows, self.weight
        if factors is not None:
            factors = factors.to(weight.device)
            rows, weight = rows / factors, weight * factors
        assert scheme.granularity != "group"  # int4 has trials of its own
        assert scheme.activations != "tensor"  # only checkpoints have that
        codes, scales = ops.quantize_weight(weight, scheme.dtype, scheme.granularity)
        input_scale = None
        if scheme.activations == "static":
            input_scale = rows.new_tensor([static_scale(self.amax, factors, scheme)])
        output = ops.linear(
            rows, codes, scales, activations=scheme.activations, input_scale=input_scale
        )
        error, total = ops.squared_error(output * self._row_weights, self._reference).tolist()
        return error / total if total else 0.0


def static_scale(amax: Tensor, factors: Tensor | None, scheme: Scheme) -> float:
    smoothed = amax if factors is None else amax / factors.to(amax.device)
    headroom = 1 if scheme.dtype == torch.int8 else _FP8_HEADROOM
    return headroom * smoothed.max().item() / scheme.max_code
