"""Which data calibrates a model, and what its plan then says about that."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowbit._calibration import takes_calibration
from narrowbit._file_names import CALIBRATION_FILE
from narrowbit._nn import Scheme
from narrowbit._plan.plan import CalibrationRecord, Plan, schemes_in
from narrowbit._text_file import read_text

Calibration = str | os.PathLike[str] | Iterable[Any] | None
_IN_MEMORY = "inputs"


def static_scheme(scheme: Scheme | Plan) -> Scheme | None:
    """One that cannot do without calibration."""
    return next((own for own in schemes_in(scheme) if own.activations == "static"), None)


def why_useless(scheme: Scheme | Plan) -> str | None:
    """Why calibration would change nothing. A plan that records some is always replayed with it."""
    if any(map(takes_calibration, schemes_in(scheme))):
        return None
    if isinstance(scheme, Scheme):
        return f"{scheme.name}, which leaves activations float"
    return None if scheme.calibration else "a plan whose schemes all leave activations float"


def data_for(scheme: Scheme | Plan, given: Calibration) -> Calibration:
    """What was given, or else a plan's own data."""
    if given is not None and (why := why_useless(scheme)):
        raise ValueError(f"quantize: `calibration` was given, but needs to be None for {why}")
    if given is not None or not isinstance(scheme, Plan):
        return given
    if scheme.inputs is not None:
        inputs: Iterable[Any] = scheme.inputs
        return inputs
    return recorded_data(scheme, "pass them as `calibration`")


def recorded_data(plan: Plan, remedy: str) -> str | Path | None:
    if plan.calibration is None:
        return None
    source = plan.calibration.source
    if source == "self":
        return source
    if source == _IN_MEMORY:
        raise ValueError(f"{plan.origin} was calibrated on inputs that it does not hold; {remedy}")
    if file := _found(plan, source):
        return file
    raise FileNotFoundError(
        f"{plan.origin} was calibrated on the inputs in {source!r}, which is not a file; {remedy}"
    )


def _found(plan: Plan, source: str) -> Path | None:
    """A relative path is tried from the working directory, and then from the plan's folder."""
    path = Path(os.path.expanduser(source))
    return next(filter(os.path.isfile, (path, Path(plan.origin).parent / path)), None)


def _name_from_elsewhere(plan: Plan, source: str) -> str:
    """A copy of the plan is saved in another folder, to which only our own file follows it."""
    is_at_hand = os.path.isfile(os.path.expanduser(source))
    if is_at_hand or source in ("self", _IN_MEMORY, CALIBRATION_FILE):
        return source
    return source_name(_found(plan, source) or source)


def source_name(data: Calibration) -> str:
    """For a `CalibrationRecord`."""
    if not isinstance(data, os.PathLike):
        return data if isinstance(data, str) else _IN_MEMORY
    name = os.fspath(data)
    return f"./{name}" if name in ("self", "none", _IN_MEMORY) else name


def file_text(file: str | os.PathLike[str]) -> str:
    if not os.path.exists(os.path.expanduser(file)):
        raise FileNotFoundError(
            f"calibration file {os.fspath(file)!r} does not exist; give a text file, self or none"
        )
    return read_text(file)


def with_source(plan: Plan, given: Calibration) -> Plan:
    """The plan, naming data that takes the place of its own. The hash stays, to be compared."""
    if given is None:
        return plan
    sha256 = plan.calibration.sha256 if plan.calibration else ""
    return replace(plan, calibration=CalibrationRecord(source_name(given), sha256), inputs=None)


def record_of_use(plan: Plan, given: Calibration, fingerprint: str) -> CalibrationRecord:
    """Warns if the inputs are not those that the plan was made with."""
    old = plan.calibration or CalibrationRecord(_IN_MEMORY)
    if old.sha256 not in ("", fingerprint):
        warnings.warn(
            f"{plan.origin}: the calibration inputs differ from those that it records, so the "
            "result is not the model that was gated; gate it again",
            stacklevel=4,
        )
    is_same_unnamed = old.sha256 == fingerprint and source_name(given) == _IN_MEMORY
    if given is None or is_same_unnamed:
        return CalibrationRecord(_name_from_elsewhere(plan, old.source), fingerprint)
    return CalibrationRecord(source_name(given), fingerprint)
