"""What `optimize` did to a model."""

import logging
from dataclasses import dataclass, field

from narrowbit._selection.listing import abridged, by_reason

_log = logging.getLogger("narrowbit")


@dataclass
class Report:
    fused: list[str] = field(default_factory=list)  # the names of blocks
    left: dict[str, str] = field(default_factory=dict)  # block -> why it is as it was
    notes: list[str] = field(default_factory=list)  # more lines for the summary

    def add(self, other: "Report", prefix: str = "") -> None:
        self.fused += [prefix + name for name in other.fused]
        self.left |= {prefix + name: why for name, why in other.left.items()}
        self.notes += other.notes

    def summary(self) -> list[str]:
        """A few lines for a person to read."""
        done = f"Fused and verified {_count(self.fused)}: {abridged(self.fused)}"
        return [done if self.fused else "Found no block to fuse", *self.notes, *self._left_lines()]

    def log(self) -> None:
        limits = self._left_lines()
        for line in self.summary():
            is_news = line in limits or not self.fused
            _log.log(logging.WARNING if is_news else logging.INFO, "%s", line)

    def _left_lines(self) -> list[str]:
        return [
            f"Left {_count(names)} unfused ({why}): {abridged(names)}"
            for why, names in by_reason(self.left).items()
        ]


def _count(blocks: list[str]) -> str:
    return "1 block" if len(blocks) == 1 else f"{len(blocks)} blocks"
