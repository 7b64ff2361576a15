"""8-bit products that `ops.linear` cannot do in one call.

Those are the ones with zero points, on either side, or with one dynamic scale for the whole input.
"""

from typing import Any

import torch
from torch import Tensor

from narrowbit import ops
from narrowbit._nn.storage.base import Tensors
from narrowbit._nn.storage.eight_bit import EightBitStorage
from narrowbit.ops._arguments import FLOAT_DTYPES, as_matrix, check_tensor, choice


class StepwiseStorage(EightBitStorage):
    def zeros(self, dtype: torch.dtype | None, device: Any) -> Tensors:
        tensors = super().zeros(dtype, device)
        if not self.scheme.symmetric_inputs:
            tensors["weight_row_sums"] = tensors["weight"].new_zeros(
                self.shape[0], dtype=torch.int32
            )
            if self.scheme.activations == "static":
                tensors["input_zero_point"] = tensors["weight"].new_zeros(1)
        return tensors

    def derived(self, codes: Tensor) -> dict[str, Tensor]:
        return {} if self.scheme.symmetric_inputs else {"weight_row_sums": ops.row_sums(codes)}

    def linear(self, input: Tensor, tensors: Tensors) -> Tensor:
        check_tensor("linear", "input", input)
        choice("linear", "input.dtype", input.dtype, FLOAT_DTYPES)
        rows, bias = as_matrix(input), tensors["bias"]
        if self.scheme.activations == "float" or rows.shape[0] == 0:
            output = self._float_product(rows, tensors)
        else:
            output = self._quantized_product(rows.detach(), tensors)
            if torch.is_grad_enabled() and input.requires_grad:
                # Adds zero, through which the gradient passes as if the input were not rounded.
                unrounded = self._float_product(rows, tensors)
                output = output + (unrounded - unrounded.detach())
        if bias is not None:
            output = output + bias
        return output.to(input.dtype).view(*input.shape[:-1], self.shape[0])

    def kernel(self, input: Tensor, tensors: Tensors) -> str:
        if self.scheme.activations != "float":
            return "a quantizer, then scaled_matmul"
        weight = tensors["weight"], tensors["weight_scale"]
        product = ops.linear_kernel(input.float(), *weight, activations="float")
        return f"{product}, then the zero points"

    # Both products are fp32, as the zero points' term may cancel most of one.
    def _float_product(self, rows: Tensor, tensors: Tensors) -> Tensor:
        rows = rows.float()
        output = ops.linear(rows, tensors["weight"], tensors["weight_scale"], activations="float")
        if self.scheme.symmetric:
            return output
        return output - rows.sum(1, keepdim=True) * _offsets(tensors)

    def _quantized_product(self, rows: Tensor, tensors: Tensors) -> Tensor:
        codes, scales, zero_points = self._quantized_input(rows, tensors)
        output = ops.scaled_matmul(
            codes,
            scales,
            tensors["weight"],
            tensors["weight_scale"],
            out_dtype=torch.float32,
            zero_points=zero_points,
            weight_row_sums=tensors.get("weight_row_sums"),
        )
        if self.scheme.symmetric:
            return output
        sums = ops.row_sums(codes)[:, None].long()
        if zero_points is not None:
            sums = sums - self.shape[1] * zero_points.long()
        return output - sums * scales * _offsets(tensors)

    def _quantized_input(
        self, rows: Tensor, tensors: Tensors
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        dtype, symmetric = self.scheme.dtype, self.scheme.symmetric_inputs
        if self.scheme.activations == "static":
            scale = tensors["input_scale"].reshape(1)
            zero_point = None if symmetric else tensors["input_zero_point"].int().reshape(1)
            codes = ops.quantize_static(rows, scale, dtype, zero_point=zero_point)
            # Codes cannot show NaN or infinity, so the row's scale does.
            marks = rows.sum(1, keepdim=True, dtype=torch.float32).isfinite()
            return codes, torch.where(marks, scale, torch.nan), zero_point
        is_per_token = self.scheme.activations == "token"
        if symmetric:
            return *ops.quantize_weight(rows, dtype, "channel" if is_per_token else "tensor"), None
        spans = rows if is_per_token else rows.reshape(1, -1)
        codes, scales, zero_points = ops.quantize_per_token_asymmetric(spans)
        return codes.view(rows.shape), scales, zero_points


def _offsets(tensors: Tensors) -> Tensor:
    """What its zero point takes from each weight of a channel, as a row."""
    return torch.mul(
        tensors["weight_zero_point"].reshape(1, -1), tensors["weight_scale"].reshape(1, -1)
    )
