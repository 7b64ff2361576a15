"""Pairs of a model and its optimized copy, and the tolerance within which they must agree."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

import narrowbit
from narrowbit._optimize import optimize_with_report
from narrowbit._optimize.llama.layer import FusedLayer
from tiny_models import PAD, relative_error, tiny_model, token_ids


def pair(architecture="llama", scheme=None, device="cpu", cache_dtype=None, **options):
    # With the usual small weights attention is uniform, and would hide wrong positions.
    plain = tiny_model(architecture, initializer_range=0.1, **options).to(device)
    if scheme is not None:
        calibration = (
            [token_ids(16, device=device), padded(device=device)] if "static" in scheme else None
        )
        narrowbit.quantize(plain, scheme, calibration=calibration)
    optimized = copy.deepcopy(plain)
    report = optimize_with_report(optimized, cache_dtype=cache_dtype)
    assert (len(report.fused), report.left) == (len(plain.model.layers), {})
    return plain, optimized


def exact_copy(model):
    """The same weights in fp64, with activations that are not quantized."""
    exact = copy.deepcopy(model)
    for name, layer in list(exact.named_modules()):
        if isinstance(layer, narrowbit.QuantizedLinear):
            dense = nn.Linear(layer.in_features, layer.out_features)
            dense.weight, dense.bias = nn.Parameter(layer.dequantize()), layer.bias
            exact.set_submodule(name, dense)
    return exact.double()


def assert_agree(found, expected, exact):
    """Fusing rounds in no more places, so it strays from `exact` no further than the original.

    By the triangle inequality, the two then differ by at most twice the original's own error.
    fp32 has no roundings to save, and its sums take another order: that is the second term.
    """
    tolerance = 2 * relative_error(expected, exact) + 16 * torch.finfo(torch.float32).eps
    error = relative_error(found, expected)
    assert tolerance < 0.5, "the original is too far off to compare with"
    assert error <= tolerance, f"they differ by {error:.3g}, but may by {tolerance:.3g}"


def padded(batch=3, length=12, *, device="cpu", seed=0):
    """Row i has 3i tokens of padding on its left."""
    ids = token_ids(batch, length, seed=seed, device=device)
    mask = torch.arange(length, device=device) >= 3 * torch.arange(batch, device=device)[:, None]
    return {"input_ids": ids.masked_fill(~mask, PAD), "attention_mask": mask.long()}


def decoded_logits(model, inputs, continuation):
    """What `generate` finds for each token, when it is made to write `continuation`."""
    start = inputs["input_ids"].shape[1]

    def force(ids, scores):
        token = continuation[:, ids.shape[1] - start, None]
        return torch.zeros_like(scores).scatter(1, token, 1.0)

    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    result = model.generate(
        **inputs, **options, max_new_tokens=continuation.shape[1], logits_processor=[force]
    )
    return torch.stack(result.logits, 1)


@contextmanager
def counting(owner=FusedLayer, method="decode"):
    real = getattr(owner, method)
    with mock.patch.object(owner, method, autospec=True, side_effect=real) as calls:
        yield calls
