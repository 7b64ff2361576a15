"""The plans that do the least harm for their cost, from the cheapest to all but float.

Harms add up, so this is a knapsack. Taking upgrades in the order of harm saved for each byte or
second solves it exactly at every cost where an upgrade ends.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from narrowbit._quality.tuning_results import Goal
from narrowbit._selection.patterns import FLOAT
from narrowbit._tune.parts import Choice, Part

Picks = tuple[Choice, ...]  # one for each part


@dataclass(frozen=True)
class _Upgrade:
    part: int
    old: Choice
    new: Choice


class Frontier:
    """Plan i + 1 is plan i with one upgrade. Each quantizes a layer, so there may be none."""

    def __init__(self, parts: Sequence[Part], goal: Goal) -> None:
        self._parts, self._goal = parts, goal
        ladders = [self._ladder(part) for part in parts]
        self._cheapest = tuple(ladder[0] for ladder in ladders)
        upgrades = (
            _Upgrade(index, *pair)
            for index, ladder in enumerate(ladders)
            for pair in itertools.pairwise(ladder)
        )
        self._upgrades = sorted(upgrades, key=lambda one: -self._merit(one.old, one.new))
        self._plans = [self._cheapest]
        for upgrade in self._upgrades:
            self._plans.append(_upgraded(self._plans[-1], upgrade))
        self._plans = list(filter(self._quantizes_a_layer, self._plans))
        self.harms = [sum(choice.harm for choice in picks) for picks in self._plans]

    def __len__(self) -> int:
        return len(self._plans)

    def __getitem__(self, index: int) -> Picks:
        return self._plans[index]

    def cheapest_within(self, harm: float) -> int:
        """The first plan that does no more than `harm`, or else the last."""
        return next((i for i, own in enumerate(self.harms) if own <= harm), len(self) - 1)

    def best_within(self, size: int) -> Picks:
        """An upgrade that does not fit makes way for smaller ones."""
        picks = self._cheapest
        room = size - sum(choice.size for choice in picks)
        for upgrade in self._upgrades:
            growth, after = upgrade.new.size - upgrade.old.size, _upgraded(picks, upgrade)
            is_next = picks[upgrade.part] is upgrade.old
            if is_next and growth <= room and self._quantizes_a_layer(after):
                picks, room = after, room - growth
        return picks

    def _cost(self, choice: Choice) -> float:
        return choice.size if self._goal == "size" else choice.seconds

    def _merit(self, old: Choice, new: Choice) -> float:
        return (old.harm - new.harm) / (self._cost(new) - self._cost(old))

    def _ladder(self, part: Part) -> list[Choice]:
        """The choices on the lower convex hull of cost and harm, cheapest first."""
        ladder: list[Choice] = []
        for choice in sorted(part.choices, key=lambda one: (self._cost(one), one.harm)):
            if ladder and choice.harm >= ladder[-1].harm:
                continue
            while ladder[1:] and self._merit(*ladder[-2:]) <= self._merit(ladder[-1], choice):
                ladder.pop()
            ladder.append(choice)
        return ladder

    def _quantizes_a_layer(self, picks: Picks) -> bool:
        pairs = zip(self._parts, picks, strict=True)
        return any(part.kind == "layers" and choice.scheme != FLOAT for part, choice in pairs)


def _upgraded(picks: Picks, upgrade: _Upgrade) -> Picks:
    return (*picks[: upgrade.part], upgrade.new, *picks[upgrade.part + 1 :])
