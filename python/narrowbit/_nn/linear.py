"""The layer that runs every scheme."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._nn.float_layers import (
    bias_of,
    conversion_obstacle,
    dense_weight_of,
    is_float_linear,
)
from narrowbit._nn.schemes import Scheme, get_scheme
from narrowbit.ops import linear
from narrowbit.ops._arguments import FLOAT_DTYPES, choice


class QuantizedLinear(nn.Module):
    """A linear layer with an 8-bit weight, whose state dict is that of compressed-tensors.

    `dtype` is the bias's. The output has the input's dtype. A new layer holds zeros: fill it with
    `load_state_dict`, or use `from_float`.
    """

    weight: nn.Parameter
    weight_scale: nn.Parameter
    input_scale: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        scheme: str | Scheme,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 0:
                raise ValueError(
                    f"QuantizedLinear: `{name}` is {size!r}, but needs to be an integer, 0 or more"
                )
        if dtype is not None:
            choice("QuantizedLinear", "dtype", dtype, FLOAT_DTYPES)
        self.in_features = in_features
        self.out_features = out_features
        self.scheme = get_scheme(scheme)

        def ones(*shape: int) -> nn.Parameter:
            return _frozen(torch.ones(shape, dtype=torch.float32, device=device))

        # The bias comes first, as a model's dtype is read from its first float parameter.
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        # Offloading and sharding move parameters and leave buffers behind.
        shape = (out_features, in_features)
        self.weight = _frozen(torch.zeros(shape, dtype=self.scheme.dtype, device=device))
        self.weight_scale = ones(*self.scheme.scale_shape(*shape))
        is_static = self.scheme.activations == "static"
        self.register_parameter("input_scale", ones(1) if is_static else None)

    @classmethod
    def from_float(
        cls, module: nn.Module, scheme: str | Scheme, *, input_scale: Tensor | float | None = None
    ) -> Self:
        """Quantizes an `nn.Linear` or a `Conv1D`, which is left as it was.

        Static schemes need `input_scale`: the input's largest magnitude over the largest code.
        """
        if not is_float_linear(module):
            raise TypeError(
                f"from_float: `module` is a {type(module).__name__}, "
                "but needs to be an nn.Linear or a Conv1D"
            )
        if obstacle := conversion_obstacle(module):
            raise ValueError(f"from_float: `module` needs to be a plain layer, but {obstacle}")
        layer = cls._from_tensors(dense_weight_of(module), bias_of(module), scheme, input_scale)
        return layer._in_mode_of(module)

    @classmethod
    def _from_tensors(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        scheme: str | Scheme,
        input_scale: Tensor | float | None,
    ) -> Self:
        layer = cls(weight.shape[1], weight.shape[0], False, scheme=scheme, device="meta")
        layer.input_scale = _checked_input_scale(input_scale, layer.scheme, weight.device)
        codes, scales = ops.quantize_weight(weight, layer.scheme.dtype, layer.scheme.granularity)
        if not scales.is_meta and not scales.isfinite().all():
            raise ValueError("from_float: `module.weight` holds inf or NaN, but needs to be finite")
        layer.weight, layer.weight_scale = _frozen(codes), _frozen(scales)
        layer.bias = None if bias is None else nn.Parameter(bias.clone())
        return layer

    def _in_mode_of(self, module: nn.Module) -> Self:
        if self.bias is not None:
            self.bias.requires_grad_(bool(module.bias.requires_grad))
        return self.train(module.training)

    def forward(self, input: Tensor) -> Tensor:
        # Attribute access would go through Module.__getattr__ four times.
        tensors: dict[str, Any] = self._parameters
        return linear(
            input,
            tensors["weight"],
            tensors["weight_scale"],
            tensors["bias"],
            activations=self.scheme.activations,
            input_scale=tensors["input_scale"],
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self.scheme.name}"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Holds the codes as bytes, since `pickle` cannot restore an FP8 tensor."""
        state: dict[str, Any] = super().__getstate__()
        state["_parameters"] = {**self._parameters, "weight": self.weight.view(torch.uint8)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight = _frozen(self.weight.view(self.scheme.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets codes and scales follow a move, but not a cast."""
        exact = (self.weight, self.weight_scale, self.input_scale)

        def keeping_bits(tensor: Tensor) -> Tensor:
            if any(tensor is kept for kept in exact):
                sample = fn(tensor.new_empty(0))
                if sample.dtype != tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(keeping_bits, recurse)
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads nothing unless every tensor fits: new codes under old scales would be garbage."""
        faults = []
        for name, own in self.named_parameters(recurse=False):
            given = state_dict.get(prefix + name)
            if not isinstance(given, Tensor):
                continue
            if name.endswith("_scale") and given.dtype in FLOAT_DTYPES:
                given = state_dict[prefix + name] = given.float().reshape(given.shape or (1,))
            if name != "bias" and given.dtype != own.dtype:
                faults.append(f"`{prefix}{name}` is {given.dtype}, but needs to be {own.dtype}")
            elif given.shape != own.shape:
                faults.append(
                    f"`{prefix}{name}` has shape {list(given.shape)}, but needs {list(own.shape)}"
                )
        error_msgs.extend(f"{fault} for scheme {self.scheme.name}" for fault in faults)
        if not faults:
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _checked_input_scale(
    value: Tensor | float | None, scheme: Scheme, device: torch.device
) -> nn.Parameter | None:
    if scheme.activations != "static":
        if value is not None:
            raise ValueError(
                f"from_float: `input_scale` was given, but needs a static scheme, not {scheme.name}"
            )
        return None
    scale = None if value is None else torch.as_tensor(value, dtype=torch.float32).detach()
    if scale is None or scale.numel() != 1 or not 0 < scale.item() < float("inf"):
        raise ValueError(
            f"from_float: `input_scale` is {value!r}, "
            f"but scheme {scheme.name} needs one finite number above 0"
        )
    return _frozen(scale.reshape(1).to(device, copy=True))
