"""The files of one diffusers model, and the checks that they fit the model in their config."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from diffusers.models.modeling_utils import ModelMixin

from narrowbit._attention.saved import check_saved, take_choice
from narrowbit._checkpoint import names, validation
from narrowbit._checkpoint.config_file import read_config_file
from narrowbit._checkpoint.contents import Contents, survey
from narrowbit._checkpoint.files import (
    DTYPES,
    FLOATS,
    Source,
    common_place,
    read_headers,
)
from narrowbit._checkpoint.formats import read_block
from narrowbit._checkpoint.loading import switch_attention
from narrowbit._checkpoint.placeholders import linear_layers
from narrowbit._checkpoint.problems import CheckpointError, about
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.diffusers_models import kept_in_fp32

STEM = "diffusion_pytorch_model"
# Where a model's own dtype shows: not in scales, which are fp32 or may be in any dtype.
_PLAIN_NAME = re.compile(r"\.(weight|bias)$")


def model_class(name: object) -> Any | None:
    """A model of diffusers itself. Nothing else can be built without running a stranger's code."""
    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, ModelMixin) else None


class StoredModel:
    """Reads the config and the headers."""

    def __init__(self, source: Source) -> None:
        self.source, self.config_file = source, source.config_file()
        self.config = read_config_file(self.config_file)
        self.block = self.config.pop("quantization_config", None)
        try:
            self.attention = take_choice(self.config)
            check_saved(self.attention)
        except ValueError as error:
            raise CheckpointError(f"{self.config_file}: {error}") from error
        self.kind: Any = model_class(name := self.config.get("_class_name"))
        if self.kind is None:
            raise CheckpointError(
                f"{self.config_file}: diffusers {diffusers.__version__} has no model {name!r}"
            )
        if self.block is not None:
            read_block(self.block, self.config_file)  # refuse before the weights are downloaded
        self.files = source.weight_files(STEM)
        self.tensors = read_headers(self.files)

    @property
    def dtype(self) -> torch.dtype:
        """That of most float weights, apart from those that the model always keeps in fp32."""
        kept, sizes = set(kept_in_fp32(self.kind)), Counter[str]()
        for name, tensor in self.tensors.items():
            is_telling = _PLAIN_NAME.search(name) and kept.isdisjoint(name.split("."))
            if is_telling and tensor.dtype in FLOATS:
                sizes[tensor.dtype] += math.prod(tensor.shape)
        return DTYPES[max(sizes, key=sizes.__getitem__, default="F32")]

    def empty(self, dtype: torch.dtype) -> Any:
        """The float model without its parameters' data, in the dtypes that diffusers gives it."""
        try:
            with _default_dtype(dtype), init_empty_weights():
                model = self.kind.from_config(self.config)
        except Exception as error:  # a constructor trips over a bad value in any way
            raise CheckpointError(f"{self.config_file} describes no model: {error!r}") from error
        kept = set(kept_in_fp32(model))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                own = dtype if kept.isdisjoint(name.split(".")) else torch.float32
                tensor.data = tensor.data.to(own)
        model.register_to_config(_name_or_path=self.source.name)
        switch_attention(model, self.attention, self.config_file)
        return model.eval()

    def survey(self, model: Any) -> Contents:
        """Gives the `empty` model its quantized layers, and checks every name, dtype and shape."""
        if self.block is not None:
            contents = survey(model, self.block, self.files)
        else:
            stored = dict(self.tensors)
            model._fix_state_dict_keys_on_load(stored)  # the names of old attention blocks
            validation.check_float_tensors(stored.values())
            placement = names.place(model, stored)
            validation.check_float_headers(model, placement)
            contents = Contents({}, [*linear_layers(model, stored)], {}, placement)
        for key in sorted(model.state_dict().keys() - contents.placement.direct.keys()):
            path, _, name = key.rpartition(".")
            # The survey has checked those, and some of them are made while loading.
            if name == "bias" or not isinstance(model.get_submodule(path), QuantizedLinear):
                with about(path):
                    raise CheckpointError(f"{common_place(self.files)}: tensor {key} is missing")
        return contents


def unused_tensors(model: Any, contents: Contents) -> list[str]:
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unused = contents.placement.unused
    return sorted(key for key in unused if not any(re.search(old, key) for old in ignored))


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
