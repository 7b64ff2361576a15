"""The objects that transformers passes around as `quantization_config`."""

import copy
from collections.abc import Iterable
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowbit._checkpoint import quark
from narrowbit._checkpoint.formats import read_block
from narrowbit._nn import get_scheme

# Exists only in memory. A folder that named it would load as garbage wherever we are not imported.
METHOD: Any = "narrowbit"


class NarrowbitConfig(QuantizationConfigMixin):
    """Given to `from_pretrained` as `quantization_config`, quantizes each layer as it is read.

    The result is that of `narrowbit.quantize(model, scheme, skip=skip)`, but the float model is
    never in memory. So it cannot be run either, and static schemes are refused.
    """

    def __init__(self, scheme: str, *, skip: Iterable[str] | None = None) -> None:
        if get_scheme(scheme).activations == "static":
            raise ValueError(
                f"NarrowbitConfig: `scheme` is {scheme!r}, which needs calibration; "
                "load the float model and call narrowbit.quantize"
            )
        if isinstance(skip, str):
            raise TypeError(
                f"NarrowbitConfig: `skip` is {skip!r}, but needs to be a list of names or globs"
            )
        self.quant_method = METHOD
        self.scheme = scheme
        self.skip = None if skip is None else list(skip)


class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's block, with each key as an attribute. Nothing is added or filled in."""

    def __init__(self, /, **block: Any) -> None:
        vars(self).update(copy.deepcopy(block))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredConfig) and vars(self) == vars(other)


class QuarkConfig(StoredConfig):
    """`QuarkConfig(**config.quantization_config)` stands in for transformers' class of this name.

    It needs no amd-quark, and raises `ValueError` for a block that narrowbit cannot run.
    """

    def __init__(self, /, **block: Any) -> None:
        block.setdefault("quant_method", quark.METHOD)
        read_block(block, "QuarkConfig")
        super().__init__(**block)


def in_disguise(block: object) -> dict[str, Any]:
    """A block that leads transformers to our quantizer, whatever the one inside it names."""
    return {"quant_method": METHOD, "stored": block}


def stored_block(config: QuantizationConfigMixin) -> Any:
    block = config.to_dict()
    return block.get("stored") if config.quant_method == METHOD else block
