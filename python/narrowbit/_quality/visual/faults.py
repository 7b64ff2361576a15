"""Output that fails whatever its score."""

import numpy as np
from numpy.typing import NDArray

from narrowbit._quality.visual.frames import Frames, as_clip, white_of

_BLANK = 2.5 / 255  # from a channel's lowest value to its highest
_PLAINLY_NOT_BLANK = 16 / 255  # so that a fade which ends a frame sooner is no fault


def contrasts(frames: Frames) -> NDArray[np.float64]:
    """Of each frame, in its most varied channel. NaN where the frame holds NaN."""
    spans = [[np.ptp(frame[..., channel]) for channel in range(3)] for frame in as_clip(frames)]
    return np.asarray(np.max(spans, axis=1) / white_of(frames), np.float64)


def faults_of(reference: NDArray[np.float64], candidate: NDArray[np.float64]) -> list[str]:
    """From the `contrasts` of the two."""
    faults = []
    for role, spans in (("reference", reference), ("candidate", candidate)):
        if not np.isfinite(spans).all():
            faults.append(f"the {role}'s output holds NaN or inf")
        elif (spans < _BLANK).all():
            faults.append(f"the {role}'s output is blank")
    lost = np.flatnonzero((candidate < _BLANK) & (reference > _PLAINLY_NOT_BLANK))
    if len(lost) and not faults:
        faults.append(
            f"the candidate's output is blank in {len(lost)} of {len(candidate)} frames, "
            f"first in frame {lost[0] + 1}"
        )
    return faults
