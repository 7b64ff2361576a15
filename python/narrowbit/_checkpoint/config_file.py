"""Reads config.json, and refuses the values on which a model's constructor would trip or hang."""

from pathlib import Path
from typing import Any

from narrowbit._checkpoint.files import read_json_object
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._parsing import shown

MAX_LAYERS = 10_000  # Llama-3.1-405B has 126


def read_config_file(file: Path) -> dict[str, Any]:
    content = read_json_object(file)
    names = content.get("architectures")
    is_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not (names is None or is_names):
        raise CheckpointError(f"{file}: architectures is {shown(names)}, but must list class names")
    for key in ("dtype", "torch_dtype"):
        if not isinstance(value := content.get(key), str | dict | None):
            raise CheckpointError(f"{file}: {key} is {shown(value)}, but must be a dtype's name")
    _check_layer_counts(file, content)
    return content


def _check_layer_counts(file: Path, config: dict[str, Any]) -> None:
    for key, value in config.items():
        is_count = key.startswith(("n_", "num_")) and key.endswith(("_layer", "_layers"))
        if is_count and isinstance(value, int) and value > MAX_LAYERS:
            raise CheckpointError(f"{file}: {key} is {value}, but the limit is {MAX_LAYERS:,}")
        if isinstance(value, dict):  # the config of a part, such as `text_config`
            _check_layer_counts(file, value)
