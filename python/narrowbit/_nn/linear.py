"""The layer that runs every scheme."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from narrowbit._nn.float_layers import (
    bias_of,
    conversion_obstacle,
    dense_weight_of,
    is_finite,
    is_float_linear,
)
from narrowbit._nn.schemes import GROUP_SIZES, Scheme, get_scheme
from narrowbit._nn.storage import storage_for
from narrowbit.ops._arguments import FLOAT_DTYPES, choice


class QuantizedLinear(nn.Linear):
    """A linear layer with an 8-bit or 4-bit weight, in the bytes that its checkpoint holds.

    `dtype` is that of the bias and of int4's scales. The output has the input's dtype. A new layer
    holds zeros: fill it with `load_state_dict`, or use `from_float`.

    It derives from `nn.Linear` because that is how PEFT and others find linear layers.
    """

    _is_hf_initialized = True  # or transformers would fill it at random, as any nn.Linear

    weight_scale: nn.Parameter
    input_scale: nn.Parameter | None
    bias: nn.Parameter | None  # type: ignore[assignment]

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
        nn.Module.__init__(self)  # nn.Linear's would make a float weight
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 0:
                raise ValueError(
                    f"QuantizedLinear: `{name}` is {size!r}, but needs to be an integer, 0 or more"
                )
        if dtype is not None:
            choice("QuantizedLinear", "dtype", dtype, FLOAT_DTYPES)
        scheme = get_scheme(scheme)
        if (fitted := scheme.fitted(in_features)) is None:
            raise ValueError(
                f"QuantizedLinear: `in_features` is {in_features}, "
                f"but scheme {scheme.name} needs a multiple of {GROUP_SIZES[0]}"
            )
        self.in_features = in_features
        self.out_features = out_features
        self.scheme = fitted
        self._storage = storage_for(fitted, out_features, in_features)

        # The bias comes first, as a model's dtype is read from its first float parameter.
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        self._hold(self._storage.zeros(dtype, device))
        one = torch.ones(1, dtype=torch.float32, device=device)
        self._hold({"input_scale": one if fitted.activations == "static" else None})

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The codes, under whichever name the state dict has them."""
        return cast(Tensor, self.__getattr__(self._storage.codes))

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
        tensors = layer._storage.quantize(weight, weight.dtype)
        layer._hold(tensors)
        # inf and NaN reach the scales, so the weight need not be read again.
        scales = [t for name, t in tensors.items() if t is not None and layer._is_float_scale(name)]
        if not weight.is_meta and not all(map(is_finite, scales)):
            raise ValueError("from_float: `module.weight` holds inf or NaN, but needs to be finite")
        layer.bias = None if bias is None else nn.Parameter(bias.clone())
        return layer

    def _in_mode_of(self, module: nn.Module) -> Self:
        if self.bias is not None:
            self.bias.requires_grad_(bool(module.bias.requires_grad))
        return self.train(module.training)

    def _hold(self, tensors: dict[str, Tensor | None]) -> None:
        # Offloading and sharding move parameters and leave buffers behind.
        for name, tensor in tensors.items():
            self.register_parameter(name, None if tensor is None else frozen(tensor))

    def forward(self, input: Tensor) -> Tensor:
        # Attribute access would go through Module.__getattr__ for each tensor.
        return self._storage.linear(input, self._parameters)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [out_features, in_features] weight that the codes stand for, as a new tensor."""
        return self._storage.dequantize(self._parameters, dtype)

    def reset_parameters(self) -> None:
        raise TypeError("QuantizedLinear cannot be initialized at random; quantize a float layer")

    def _replicate_for_data_parallel(self) -> Self:
        raise TypeError(
            "nn.DataParallel cannot replicate a QuantizedLinear; run one process for each GPU"
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self.scheme.name}"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Holds FP8 tensors as bytes, since `pickle` cannot restore them."""
        state: dict[str, Any] = super().__getstate__()
        fp8 = {
            name: t
            for name, t in self._parameters.items()
            if t is not None and t.dtype == torch.float8_e4m3fn
        }
        as_bytes = {name: tensor.view(torch.uint8) for name, tensor in fp8.items()}
        return state | {"_parameters": self._parameters | as_bytes, "_fp8_names": list(fp8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = state.pop("_fp8_names")
        super().__setstate__(state)
        self._hold({name: getattr(self, name).view(torch.float8_e4m3fn) for name in names})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets codes and scales follow a move, but not a cast."""
        exact = [tensor for name, tensor in self._parameters.items() if name != "bias"]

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
        given = {
            name: tensor
            for name, _ in self.named_parameters(recurse=False)
            if isinstance(tensor := state_dict.get(prefix + name), Tensor)
        }
        for name, tensor in given.items():
            if self._is_float_scale(name) and tensor.dtype in FLOAT_DTYPES:
                dtype = torch.float32 if self._storage.scales_are_fp32 else tensor.dtype
                given[name] = tensor.to(dtype).reshape(tensor.shape or (1,))
        faults = [
            f"`{prefix}{name}` {fault} for scheme {self.scheme.name}"
            for name, tensor in given.items()
            if (fault := self._misfit(name, tensor))
        ]
        error_msgs.extend(faults)
        if faults:
            return
        if "weight_scale" in given:  # copying would round int4's scales to the old ones' dtype
            self.weight_scale.data = self.weight_scale.data.to(given["weight_scale"].dtype)
        state_dict.update({prefix + name: tensor for name, tensor in given.items()})
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _is_float_scale(self, name: str) -> bool:
        return name.endswith("_scale") and self.get_parameter(name).dtype in FLOAT_DTYPES

    def _misfit(self, name: str, given: Tensor) -> str | None:
        own = self.get_parameter(name)
        takes_any_float = self._is_float_scale(name) and given.dtype in FLOAT_DTYPES
        if name != "bias" and not takes_any_float and given.dtype != own.dtype:
            return f"is {given.dtype}, but needs to be {own.dtype}"
        if given.shape != own.shape:
            return f"has shape {list(given.shape)}, but needs {list(own.shape)}"
        return self._storage.wrong_constant(name, given)


def frozen(tensor: Tensor) -> nn.Parameter:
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
    if not scheme.symmetric_inputs:
        raise ValueError(
            f"from_float: scheme {scheme.name} needs a zero point, which it cannot find"
        )
    scale = None if value is None else torch.as_tensor(value, dtype=torch.float32).detach()
    if scale is None or scale.numel() != 1 or not 0 < scale.item() < float("inf"):
        raise ValueError(
            f"from_float: `input_scale` is {value!r}, "
            f"but scheme {scheme.name} needs one finite number above 0"
        )
    return frozen(scale.reshape(1).to(device, copy=True))
