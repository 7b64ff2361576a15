"""How a `skip` entry or a plan's pattern matches the names of modules."""

import glob
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

FLOAT = "float"


class Names:
    """Modules' names, indexed: a plan may have a rule for each, and each rule needs its matches."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = [name for name in names if name]
        self._by_run: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            parts = name.split(".")
            spans = itertools.combinations(range(len(parts) + 1), 2)
            for run in {".".join(parts[start:stop]) for start, stop in spans}:
                self._by_run[run].append(name)

    def holding(self, run: str) -> list[str]:
        """Those in which `run` stands as whole components."""
        return self._by_run.get(run, [])

    def covered_by(self, pattern: str) -> list[str]:
        """Those whose whole trailing components it matches, or those of a module above."""
        if literal(pattern) == pattern:
            return self.holding(pattern)
        return [name for name in self._names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]


def literal(name: str) -> str:
    return glob.escape(name)


def short_rules(schemes: Mapping[str, str], sensitive: Collection[str]) -> list[tuple[str, str]]:
    """The exceptions by name, then `*` for the commonest scheme of those that it can take."""
    counts = Counter(scheme for name, scheme in schemes.items() if name not in sensitive)
    usual = max(counts, key=counts.__getitem__, default=FLOAT)
    exceptions = [
        name for name, own in schemes.items() if own != (FLOAT if name in sensitive else usual)
    ]
    covered = Names(schemes).holding
    # A name also matches the longer ones that hold it, so those need earlier rules of their own.
    named = {other for name in exceptions for other in covered(name)}
    ordered = sorted(filter(named.__contains__, schemes), key=lambda name: len(covered(name)))
    rules = [(literal(name), schemes[name]) for name in ordered]
    has_rest = any(name not in named and name not in sensitive for name in schemes)
    return [*rules, ("*", usual)] if has_rest and usual != FLOAT else rules
