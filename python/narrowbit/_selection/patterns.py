"""How a `skip` entry or a plan's pattern matches the names of modules."""

import glob
from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

FLOAT = "float"


def covers(pattern: str, name: str) -> bool:
    """Whether it matches whole trailing components of the name, or of a module above."""
    return bool(name) and fnmatchcase(f".{name}.", f"*.{pattern}.*")


def literal(name: str) -> str:
    return glob.escape(name)


def short_rules(schemes: Mapping[str, str], sensitive: Collection[str]) -> list[tuple[str, str]]:
    """The exceptions by name, then `*` for the commonest scheme of those that it can take."""
    counts = Counter(scheme for name, scheme in schemes.items() if name not in sensitive)
    usual = max(counts, key=counts.__getitem__, default=FLOAT)
    exceptions = [
        name for name, own in schemes.items() if own != (FLOAT if name in sensitive else usual)
    ]

    def covered(name: str) -> list[str]:
        return [other for other in schemes if f".{name}." in f".{other}."]

    # A name also matches the longer ones that hold it, so those need earlier rules of their own.
    named = {other for name in exceptions for other in covered(name)}
    ordered = sorted(filter(named.__contains__, schemes), key=lambda name: len(covered(name)))
    rules = [(literal(name), schemes[name]) for name in ordered]
    has_rest = any(name not in named and name not in sensitive for name in schemes)
    return [*rules, ("*", usual)] if has_rest and usual != FLOAT else rules
