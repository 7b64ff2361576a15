"""What `narrowbit inspect` found in one model, for people and for machines."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from narrowbit._checkpoint.inspection import TOKEN_COUNTS, Findings, LayerFacts
from narrowbit._selection.listing import abridged
from narrowbit._sizes import format_bytes

JSON_VERSION = 1


def to_dict(findings: Findings, device: str) -> dict[str, Any]:
    content = dataclasses.asdict(findings)
    for layer in content["layers"].values():
        layer["kernels"] = dict(zip(TOKEN_COUNTS, layer["kernels"], strict=True))
    bits = _bits_a_weight(findings)
    sizes = {"bits": bits, "times_smaller": bits and 16 / bits}
    return {"version": JSON_VERSION, "device": device, **sizes, **content}


def _bits_a_weight(findings: Findings) -> float | None:
    """Files with a problem may be short of any number of weights."""
    is_known = findings.weights and not findings.problems
    return 8 * findings.stored_bytes / findings.weights if is_known else None


def overview(findings: Findings) -> Iterator[str]:
    if findings.architecture:
        yield f"Model    {findings.architecture} in {findings.dtype}, {findings.weights:,} weights"
    yield f"Format   {findings.format or 'unknown'}"
    size = f"Size     {format_bytes(findings.stored_bytes)} in {findings.files} file(s)"
    if bits := _bits_a_weight(findings):
        size += (
            f": {bits:.2f} bits a weight, {bits / 16:.0%} of "
            f"{format_bytes(2 * findings.weights)} in 16 bits"
        )
    yield size


def paragraphs(findings: Findings, device: str) -> Iterator[str]:
    """A paragraph for each scheme and its kernels, with a line for layers that are alike."""
    sections: dict[tuple[str, tuple[str, ...]], dict[str, LayerFacts]] = defaultdict(dict)
    for name, layer in findings.layers.items():
        sections[layer.scheme, layer.kernels][name] = layer
    for (scheme, kernels), layers in sections.items():
        yield f"\n{scheme}: {len(layers)} layer(s), {_mean_bits(layers):.2f} bits a weight"
        if len(set(kernels)) == 1:
            yield f"  kernel on {device}: {kernels[0]}"
        else:
            for count, kernel in zip(TOKEN_COUNTS, kernels, strict=True):
                yield f"  kernel on {device} for {count} token(s): {kernel}"
        alike: dict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
        for name, layer in layers.items():
            alike[re.sub(r"\b\d+\b", "", name), layer.shape].append(name)
        for (_, shape), names in alike.items():
            yield f"  {'x'.join(map(str, shape)):>14}  {_in_brief(names)}"


def _mean_bits(layers: dict[str, LayerFacts]) -> float:
    sizes = [(math.prod(layer.shape), layer.bits) for layer in layers.values()]
    return sum(size * bits for size, bits in sizes) / max(sum(size for size, _ in sizes), 1)


def _in_brief(names: list[str]) -> str:
    """`abridged` joins names by their first index. Experts have a second, which is starred."""
    starred = dict.fromkeys(re.sub(r"(\b\d+\..*?\.)\d+\b", r"\1*", name) for name in names)
    if len(starred) == len(names):
        return abridged(names)
    return f"{abridged(starred)} ({len(names)} layers)"


def faults(findings: Findings) -> Iterator[str]:
    yield ""
    yield from (f"Warning: {warning}" for warning in findings.warnings)
    yield from (f"Problem: {problem}" for problem in findings.problems)
    if not findings.problems:
        yield "No problem found"
