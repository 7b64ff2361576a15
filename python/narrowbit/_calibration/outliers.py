"""Picks the layers whose inputs quantize so badly that they are better left float."""

from collections.abc import Iterable

MAX_WEIGHT_ONLY_SHARE = 0.10
# A weight-only layer is slower on many rows, so its input must do real harm: more squared error
# than FP8 rounding adds to any input, which is about 0.027 ** 2.
OUTLIER_ERROR = 0.04**2

# Siblings that serving engines join into one matmul.
_FUSED_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
)


def fused_groups(names: Iterable[str], more: Iterable[tuple[str, ...]] = ()) -> list[list[str]]:
    """Partitions layers into groups that must share a scheme and a static input scale."""
    fused = (*_FUSED_NAMES, *more)
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        parent, _, child = name.rpartition(".")
        first = next((parts[0] for parts in fused if child in parts), child)
        groups.setdefault((parent, first), []).append(name)
    return list(groups.values())


def choose_weight_only(gains: dict[str, float], sizes: dict[str, int]) -> set[str]:
    """Spends the budget on the groups with an outlier, best gain for each weight first.

    `gains` is the error that a float input would save a layer, and `sizes` covers every layer.
    """

    def size(group: list[str]) -> int:
        return sum(sizes[name] for name in group)

    def merit(group: list[str]) -> float:
        return sum(gains.get(name, 0) for name in group) / size(group)

    budget = MAX_WEIGHT_ONLY_SHARE * sum(sizes.values())
    chosen: set[str] = set()
    for group in sorted(fused_groups(sizes), key=merit, reverse=True):
        if size(group) <= budget and any(gains.get(name, 0) > OUTLIER_ERROR for name in group):
            budget -= size(group)
            chosen.update(group)
    return chosen
