import dataclasses

import pytest
import torch

from four_bit_reference import random_weight, tensors_of
from narrowbit import ops
from op_reference import is_poisoned, poisoned

X = torch.ones(4, 128)


def weight_of(kind, device="cpu"):
    return random_weight(kind, (12, 128), 64, device)


def each_use(weight, device):
    return (
        lambda: ops.dequantize_4bit(weight),
        lambda: ops.linear_4bit(X.to(device), weight),
        lambda: ops.linear_4bit(X.to(device).bfloat16().repeat(500, 1), weight),
    )


@pytest.mark.parametrize("kind", ["nf4", "fp4-nested", "int4-fp16-zeros"])
def test_every_tensor_of_a_weight_is_checked(device, kind):
    weight = weight_of(kind, device)
    for name, good in tensors_of(weight).items():
        flat = good.flatten()
        damaged = [flat[1:], torch.cat([flat, flat[:1]]), good.long(), good.double()]
        if good.numel() > 1:
            damaged.append(torch.stack([good, good], -1)[..., 0])
        for bad in damaged:
            for use in each_use(dataclasses.replace(weight, **{name: bad}), device):
                with pytest.raises(ValueError, match=rf"`(\w+\.)?{name}` has"):
                    use()


@pytest.mark.parametrize(
    ("kind", "changes", "field"),
    [
        ("nf4", {"format": "nf3"}, "format"),
        ("nf4", {"format": "int4"}, "codes"),
        ("nf4", {"shape": (13, 128)}, "codes"),
        ("nf4", {"shape": (2**40, 128)}, "codes"),
        ("nf4", {"shape": (-12, -128)}, "shape"),
        ("nf4", {"block_size": 32}, "scales"),
        ("nf4", {"block_size": 0}, "block_size"),
        ("nf4", {"block_size": 48}, "block_size"),
        ("nf4", {"block_size": 8192}, "block_size"),
        ("nf4", {"scales": torch.ones(24).half()}, "scales"),
        ("nf4", {"scales": torch.ones(24, dtype=torch.uint8)}, "scales"),
        ("nf4", {"zero_points": torch.ones(2, 2, dtype=torch.int32)}, "zero_points"),
        ("nf4-nested", {"scales": torch.ones(24)}, "scales"),
        ("nf4-nested", {"nested_table": None}, "nested_table"),
        ("nf4-nested", {"nested_scales": None}, "nested_scales"),
        ("nf4-nested", {"nested_offset": None}, "nested_offset"),
        ("nf4-nested", {"nested_block_size": 0}, "nested_block_size"),
        ("nf4-nested", {"nested_block_size": 100}, "nested_block_size"),
        ("nf4-nested", {"nested_block_size": 8}, "nested_scales"),
        ("int4-fp32", {"block_size": 256}, "block_size"),
        ("int4-fp32", {"scales": torch.ones(2, 12)}, "scales"),
        ("int4-fp32", {"codes": torch.ones(16, 12, dtype=torch.int32)}, "codes"),
        ("int4-fp32", {"zero_points": torch.ones(4, 1, dtype=torch.int32)}, "zero_points"),
    ],
)
def test_fields_that_do_not_fit_together_are_named(kind, changes, field):
    for use in each_use(dataclasses.replace(weight_of(kind), **changes), "cpu"):
        with pytest.raises(ValueError, match=rf"`(\w+\.)?{field}`"):
            use()


CASES = {
    "`input.dtype` is torch.float64": lambda: ops.quantize_4bit(X.double(), "nf4"),
    "`input.dtype` is torch.int32": lambda: ops.quantize_4bit(X.int(), "fp4"),
    "`format` is 'e2m1'": lambda: ops.quantize_4bit(X, "e2m1"),
    "`format` is 'int8'": lambda: ops.table_4bit("int8", "cpu"),
    "`block_size` is 16": lambda: ops.quantize_4bit(X, "nf4", block_size=16),
    "`block_size` is 0": lambda: ops.quantize_4bit(X, "nf4", block_size=0),
    "`block_size` is -64": lambda: ops.quantize_4bit(X, "nf4", block_size=-64),
    "multiple of `block_size`, 256": lambda: ops.quantize_4bit(X, "int4", block_size=256),
    r"`input` has shape \[128\]": lambda: ops.quantize_4bit(X[0], "int4"),
    "`nested`": lambda: ops.quantize_4bit(X, "int4", nested=True),
    "`scale_dtype` needs int4": lambda: ops.quantize_4bit(X, "nf4", scale_dtype=torch.half),
    "`scale_dtype` is torch.int8": lambda: ops.quantize_4bit(X, "int4", scale_dtype=torch.int8),
    "`dtype` is torch.float64": lambda: ops.dequantize_4bit(weight_of("nf4"), torch.float64),
    r"`input` has shape \[4, 127\]": lambda: ops.linear_4bit(X[:, 1:], weight_of("nf4")),
    "`input` has dtype int64": lambda: ops.linear_4bit(X.long(), weight_of("nf4")),
    r"`bias` has shape \[4\]": lambda: ops.linear_4bit(X, weight_of("nf4"), X[:, 0]),
    r"shape.* \[1, 4, 128\]": lambda: ops.linear_4bit(X, ops.quantize_4bit(X[None], "nf4")),
    "tensors are on cpu and meta": lambda: ops.linear_4bit(X.to("meta"), weight_of("nf4")),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_arguments_are_named(message):
    with pytest.raises(ValueError, match=message):
        CASES[message]()


def test_a_non_tensor_is_a_type_error():
    with pytest.raises(TypeError, match="`input` has type <class 'list'>"):
        ops.quantize_4bit([1.0], "nf4")
    with pytest.raises(TypeError, match="needs a FourBitTensor"):
        ops.linear_4bit(X, X)
    with pytest.raises(TypeError, match="scales` has type <class 'float'>"):
        ops.dequantize_4bit(dataclasses.replace(weight_of("nf4"), scales=1.0))


def test_bad_outputs_are_refused_before_anything_is_written(device):
    weight, memory = weight_of("nf4", device), poisoned((12, 256), torch.float32, device)
    dense = memory[:6].view(12, 128)
    for out in (memory, memory[:, :128], dense.view(128, 12), dense[:1].expand(12, -1)):
        with pytest.raises(ValueError, match="`out` has"):
            ops.dequantize_4bit(weight, out=out)
    aliased = dataclasses.replace(weight, scales=dense[0, :24])
    with pytest.raises(ValueError, match="`out` has memory in common with"):
        ops.dequantize_4bit(aliased, out=dense)
    assert is_poisoned(memory)


def test_mixed_devices(cuda):
    weight = weight_of("nf4-nested", cuda)
    for name, good in tensors_of(weight).items():
        for use in each_use(dataclasses.replace(weight, **{name: good.cpu()}), cuda):
            with pytest.raises(ValueError, match=r"has device .* but needs"):
                use()
