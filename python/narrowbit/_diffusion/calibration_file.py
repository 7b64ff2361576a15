"""The file that calibrates a pipeline, in `narrowbit quantize` and `narrowbit gate`."""

import json
from typing import Any

# The calls that `tune` calibrated on, beside the plan that names them.
CALIBRATION_FILE = "narrowbit-calibration.jsonl"
Call = str | dict[str, Any]  # a prompt, or the pipeline's keywords


def calls_in(name: str, text: str) -> list[Call]:
    """A prompt on each line or, if the file's `name` ends in .jsonl, an object of keywords."""
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    if not name.lower().endswith(".jsonl"):
        return [line for _, line in lines if line]
    return [_json_object(f"{name}, line {number},", line) for number, line in lines if line]


def _json_object(where: str, line: str) -> dict[str, Any]:
    try:
        call = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(call, dict):
        raise ValueError(f"{where} must be a JSON object of the pipeline's keywords")
    return call
