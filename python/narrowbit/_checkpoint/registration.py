"""`narrowbit.register` and `narrowbit.unregister`."""

from functools import partial
from typing import Any

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from narrowbit._checkpoint import bitsandbytes, quark
from narrowbit._checkpoint.configs import QuarkConfig, StoredConfig
from narrowbit._checkpoint.formats import READERS
from narrowbit._checkpoint.quantizer import Quantizer

_QUANTIZERS: dict[str, Any] = AUTO_QUANTIZER_MAPPING
_CONFIGS: dict[str, Any] = AUTO_QUANTIZATION_CONFIG_MAPPING
_BITSANDBYTES = f"{bitsandbytes.METHOD}_4bit"

# While we are registered: transformers' own quantizer and config class for each method.
_replaced: dict[str, tuple[Any, Any]] = {}


def register() -> None:
    """Has `from_pretrained` load quantized checkpoints with narrowbit, until `unregister`.

    This holds for the whole process, and for the formats that `narrowbit.load` reads.
    """
    for method in READERS:
        key = _BITSANDBYTES if method == bitsandbytes.METHOD else method
        if key not in _replaced:
            _replaced[key] = _QUANTIZERS[key], _CONFIGS[key]
            _QUANTIZERS[key] = partial(_choose_quantizer, *_replaced[key])
            if key != _BITSANDBYTES:  # transformers insists on its own class there
                _CONFIGS[key] = QuarkConfig if key == quark.METHOD else StoredConfig


def unregister() -> None:
    """Gives the formats back to their usual loaders. Models that are loaded already still work."""
    while _replaced:
        key, usual = _replaced.popitem()
        _QUANTIZERS[key], _CONFIGS[key] = usual


def _choose_quantizer(usual: Any, usual_config: Any, config: Any, **options: Any) -> Any:
    """A request to quantize a float model with another package is still that package's."""
    if options.get("pre_quantized", True):
        return Quantizer(config, **options)
    is_ours = isinstance(config, StoredConfig)
    return usual(usual_config.from_dict(config.to_dict()) if is_ours else config, **options)
