"""Lists the names of layers for a person to read."""

import itertools
from collections import defaultdict
from collections.abc import Iterable


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, why in reasons.items():
        names[why].append(name)
    return names


def abridged(names: Iterable[str], limit: int = 6) -> str:
    """Joins names, writing those that differ in their first index as `layers.{0,3}.mlp`."""
    indices: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        parts = name.split(".")
        position = next((i for i, part in enumerate(parts) if part.isdigit()), 0)
        number = parts[position] if parts[position].isdigit() else None
        if number is not None:
            parts[position] = ""
        indices[tuple(parts)].append(number or "")
    patterns = [
        ".".join(part or _index_set(numbers) for part in parts)
        for parts, numbers in indices.items()
    ]
    rest = f" and {len(patterns) - limit} more" if len(patterns) > limit else ""
    return ", ".join(patterns[:limit]) + rest


def _index_set(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    is_run = all(int(after) == int(before) + 1 for before, after in itertools.pairwise(numbers))
    inner = f"{numbers[0]}..{numbers[-1]}" if is_run and len(numbers) > 2 else ",".join(numbers)
    return "{" + inner + "}"
