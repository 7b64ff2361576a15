"""A checkpoint's problems: a load stops at the first, and `inspect` goes on to find them all."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_found: ContextVar[dict[object, str] | None] = ContextVar("problems", default=None)


class CheckpointError(ValueError):
    """A checkpoint is damaged, or asks for something that narrowbit cannot do."""


@contextlib.contextmanager
def collecting() -> Iterator[dict[object, str]]:
    """Yields the first problem of each subject, as the checks within find them."""
    found: dict[object, str] = {}
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


@contextlib.contextmanager
def about(subject: object) -> Iterator[None]:
    """Marks a check of one file or layer, which those of others do not depend on.

    Outside `collecting`, this changes nothing.
    """
    found = _found.get()
    try:
        yield
    except Exception as error:
        if found is None:
            raise
        # What follows a subject's first problem is its consequence, in whatever form.
        if subject not in found:
            if not isinstance(error, CheckpointError | OSError):
                raise
            found[subject] = str(error)
