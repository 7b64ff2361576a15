"""Silences diffusers for the commands, which report faults and progress themselves."""

import contextlib
import logging
from collections.abc import Iterator

from narrowbit._diffusion.sources import require_diffusers


@contextlib.contextmanager
def quiet_diffusers() -> Iterator[None]:
    """transformers too, which loads the text encoders."""
    require_diffusers()
    from diffusers.utils import logging as theirs

    from narrowbit._checkpoint.models import quiet_transformers

    verbosity, had_bars = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    if not logging.getLogger("narrowbit").isEnabledFor(logging.DEBUG):
        theirs.set_verbosity_error()
    theirs.disable_progress_bar()
    try:
        with quiet_transformers():
            yield
    finally:
        theirs.set_verbosity(verbosity)
        if had_bars:
            theirs.enable_progress_bar()
