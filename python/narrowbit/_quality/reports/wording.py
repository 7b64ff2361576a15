"""Figures, verdicts and other people's text, worded the same in every report."""

import math
import re
from collections.abc import Sequence

from narrowbit._quality.results import Case, Metric, Setting
from narrowbit._sizes import byte_unit, format_bytes

# Control characters, line and paragraph separators, marks that reorder the text around them,
# surrogates (from file names that are not UTF-8), and the two code points that XML also forbids.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_LONGEST_NAME = 200
_SIZE_KEY = "weight_bytes"  # of the metric that counts bytes


def visible(text: str) -> str:
    """One line that no terminal or parser acts on, with Python's escapes for what they would."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."


def figure(value: float | None) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "NaN"
    size = abs(value)
    if size >= 1e6 or 0 < size < 1e-4:
        return f"{value:.2e}"
    if 0 < size < 1e-2:
        return f"{value:#.3g}"
    return f"{value:.2f}" if size >= 10 else f"{value:.4f}"


def limit_of(metric: Metric) -> str:
    if metric.limit is None:
        return ""
    if metric.key == _SIZE_KEY:
        return size(metric.limit, _size_decimals(metric))
    return str(float(metric.limit)).removesuffix(".0")


def value_of(metric: Metric) -> str:
    """The value, with more digits where rounding would put it on the wrong side of the limit."""
    if metric.key == _SIZE_KEY:
        return size(metric.value, _size_decimals(metric))
    if metric.limit is None:
        return figure(metric.value)
    texts = [figure(metric.value), *(f"{metric.value:.{digits}g}" for digits in range(5, 18))]
    return next((t for t in texts if (float(t) <= metric.limit) == metric.passed), texts[-1])


def size(count: float | None, decimals: int | None = None) -> str:
    """By default to at least three digits."""
    if count is None or not math.isfinite(count):
        return figure(count)
    return format_bytes(count, decimals or (2 if count < 10 * byte_unit(count)[1] else 1))


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return figure(seconds)
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.4g} ms"


def setting(value: Setting) -> str:
    if isinstance(value, list | tuple):
        items = (f'"{shortened(item)}"' if isinstance(item, str) else str(item) for item in value)
        return f"[{', '.join(items)}]"
    return "none" if value is None else str(value)


def verdict(passed: bool) -> str:
    return "PASS" if passed else "FAIL"


def outcome(case: Case) -> str:
    return "ERROR" if case.error is not None else verdict(case.passed)


def reasons(case: Case) -> list[str]:
    """Why a case did not pass."""
    if case.error is not None:
        return [case.error or "it could not be run", *case.faults]
    found = [*case.faults, *(_excess(metric) for metric in case.metrics if not metric.passed)]
    return found if found or case.passed else ["no figure has a limit, so nothing was judged"]


def tally(cases: Sequence[Case]) -> str:
    passed = sum(case.passed for case in cases)
    broken = sum(case.error is not None for case in cases)
    text = f"{passed} of {len(cases)} case{'' if len(cases) == 1 else 's'} passed"
    return f"{text}, {broken} could not be run" if broken else text


def _size_decimals(metric: Metric) -> int | None:
    """More than usual where a size that is over its budget would look equal to it."""
    choices = (None, *range(2, 10))
    differing = (d for d in choices if size(metric.value, d) != size(metric.limit, d))
    return None if metric.passed else next(differing, None)


def _excess(metric: Metric) -> str:
    if math.isnan(metric.value):
        return f"{metric.label} is not a number"
    return f"{metric.label} is {value_of(metric)}, above the limit of {limit_of(metric)}"
