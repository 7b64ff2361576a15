"""Reads config.json, and refuses values that a model's constructor would trip on or misread."""

import warnings
from pathlib import Path
from typing import Any

from narrowbit._checkpoint.files import read_json_object
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._parsing import shown

MAX_LAYERS = 10_000  # Llama-3.1-405B has 126
# transformers checks the type of a config's other numbers, but takes true for 1 in these.
_ROTARY_NUMBERS = ("rope_theta", "partial_rotary_factor", "factor")


def read_config_file(file: Path) -> dict[str, Any]:
    content = read_json_object(file)
    names = content.get("architectures")
    is_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not (names is None or is_names):
        raise CheckpointError(f"{file}: architectures is {shown(names)}, but must list class names")
    for key in ("dtype", "torch_dtype"):
        if not isinstance(value := content.get(key), str | dict | None):
            raise CheckpointError(f"{file}: {key} is {shown(value)}, but must be a dtype's name")
    _check_numbers(file, content)
    return content


def _check_numbers(file: Path, config: dict[str, Any]) -> None:
    for key, value in config.items():
        is_count = key.startswith(("n_", "num_")) and key.endswith(("_layer", "_layers"))
        if is_count and isinstance(value, int) and value > MAX_LAYERS:
            raise CheckpointError(f"{file}: {key} is {value}, but the limit is {MAX_LAYERS:,}")
        if key in _ROTARY_NUMBERS and isinstance(value, bool):
            raise CheckpointError(f"{file}: {key} is {str(value).lower()}, but must be a number")
        # Only a warning, as a model without rotary embeddings ignores it.
        if key == "rope_theta" and isinstance(value, int | float) and value <= 0:
            warnings.warn(f"{file}: {key} is {value}, which gives no valid angles", stacklevel=1)
        if isinstance(value, dict):  # the config of a part, such as `text_config`
            _check_numbers(file, value)
