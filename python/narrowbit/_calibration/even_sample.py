"""Keeps a few of a pipeline's steps, whose number is not known beforehand."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

SIZE = 8
_GOLDEN_SHARE = (5**0.5 - 1) / 2
_Item = TypeVar("_Item")


class EvenSample(Generic[_Item]):
    """Item i draws the lot `i * 0.618 mod 1`. The lowest lots are spread evenly, from the first."""

    def __init__(self, size: int = SIZE) -> None:
        self._size, self._offered = size, 0
        self._items: dict[float, _Item] = {}

    def offer(self, make: Callable[[], _Item]) -> _Item | None:
        """Makes and returns the next item, unless the sample has no place for it."""
        lot = self._offered * _GOLDEN_SHARE % 1
        self._offered += 1
        if len(self._items) == self._size:
            if lot > (highest := max(self._items)):
                return None
            del self._items[highest]
        self._items[lot] = make()
        return self._items[lot]

    def __iter__(self) -> Iterator[_Item]:
        return iter(self._items.values())
