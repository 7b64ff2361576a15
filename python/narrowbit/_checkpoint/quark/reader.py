"""Reads the `quantization_config` block, and refuses by name whatever we cannot run."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from narrowbit._checkpoint.coding import Coding, Reading, Unapplied, reading
from narrowbit._checkpoint.coding.reading import read_object, read_patterns, require
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._checkpoint.quark import tensors
from narrowbit._checkpoint.quark.specs import read_entry

# These leave nothing behind but other values of the weights.
_FOLDED = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "autosmoothquant")
_ONLINE_ROTATIONS = ("r3", "r4", "online_r1_rotation")
_SOFTMAX = Unapplied("quantization of attention's probabilities", r"prob_output_(scale|zero_point)")


def read(block: dict[str, Any]) -> Reading:
    export = _read_map(block, "export")
    require(
        "export.weight_format", export.get("weight_format", "real_quantized"), ("real_quantized",)
    )
    require(
        "export.pack_method",
        pack := export.get("pack_method", "reorder"),
        ("reorder", "order", None),
    )
    require("quant_mode", block.get("quant_mode", "eager_mode"), ("eager_mode",))
    _refuse_algorithms(block.get("algo_config"))
    excluded = read_patterns("exclude", block.get("exclude") or [])
    cached = _read_map(block, "kv_cache_quant_config")
    unapplied = [reading.KV_CACHE] if cached else []
    if block.get("softmax_quant_spec"):
        unapplied.append(_SOFTMAX)

    def read_one(key: str, entry: Any, is_cached: bool = False) -> tensors.Spelling | None:
        try:
            spelling = read_entry(entry, unapplied)
        except CheckpointError as error:
            raise CheckpointError(f"{key}: {error}") from None
        if entry.get("output_tensors") and not is_cached:
            unapplied.append(reading.OUTPUTS)
        legacy = "export" not in block
        return spelling and replace(spelling, interleaved=pack == "reorder", legacy=legacy)

    default = read_one("global_quant_config", block.get("global_quant_config"))
    if "Linear" in (by_type := _read_map(block, "layer_type_quant_config")):
        default = read_one("layer_type_quant_config['Linear']", by_type["Linear"])
    by_glob = {
        glob: read_one(f"layer_quant_config[{glob!r}]", entry, glob in cached)
        for glob, entry in _read_map(block, "layer_quant_config").items()
    }

    def coding_of(layer: Layer) -> Coding | None:
        if layer.classes[0] != "Linear" or any(_excludes(entry, layer) for entry in excluded):
            return None
        matching = (own for glob, own in by_glob.items() if _matches(glob, layer))
        spelling = next(matching, default)
        return tensors.coding(layer, spelling) if spelling else None

    return Reading(coding_of, tuple(unapplied))


def _refuse_algorithms(given: object) -> None:
    """Refuses those that add to the forward pass, and those that we do not know."""
    for entry in given if isinstance(given, list) else [given] if given else []:
        algorithm = read_object("algo_config", entry)
        name = str(algorithm.get("name")).lower()
        require("algo_config.name", name, (*_FOLDED, "rotation"))
        for key in filter(algorithm.get, _ONLINE_ROTATIONS):
            raise CheckpointError(
                f"algo_config rotates activations at run time ({key}), which is not supported"
            )


def _read_map(block: dict[str, Any], key: str) -> dict[str, Any]:
    return {} if block.get(key) is None else read_object(key, block[key])


def _matches(glob: str, layer: Layer) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for name in layer.names)


def _excludes(entry: str, layer: Layer) -> bool:
    """Quark reads an entry as a glob, and vLLM as a name or a regex."""
    if entry.startswith("re:"):
        return any(re.match(entry[3:], name) for name in layer.names)
    return _matches(entry, layer)
