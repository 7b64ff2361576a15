"""A benchmark's results, for people and for machines."""

from dataclasses import dataclass, field

Cell = str | int | float


@dataclass
class Table:
    title: str
    rows: list[dict[str, Cell]] = field(default_factory=list)

    def markdown(self) -> str:
        names = list(self.rows[0])
        lines = [[_format(row[name]) for name in names] for row in self.rows]
        grid = [names, ["---"] * len(names), *lines]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in grid)


def _format(cell: Cell) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.0f}" if abs(cell) >= 999.5 else f"{cell:#.3g}".rstrip(".")
