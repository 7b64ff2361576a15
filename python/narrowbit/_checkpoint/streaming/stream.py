"""Streams a transformers model, whose tensors may go by other names in its files."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from narrowbit._checkpoint import names
from narrowbit._checkpoint.files import read_headers
from narrowbit._checkpoint.streaming.shards import write_shards
from narrowbit._checkpoint.streaming.sources import find_experts_sources, find_sources
from narrowbit._checkpoint.streaming.tensors import StreamOptions, converted_tensors
from narrowbit._selection.layers import Selection
from narrowbit.ops._arguments import dtype_name

_MAX_SHARD_BYTES = 10**9


class Stream:
    """Takes a float model from `load_empty`, its files, and what will be quantized.

    Quantize and save the model as any other, with `write` as the way to write it. So the layers,
    names, dtypes and config are chosen by the same code as for a model in memory.
    """

    def __init__(self, model: PreTrainedModel, files: list[Path], selection: Selection) -> None:
        stored = read_headers(files)
        self._model, self._selection = model, selection
        self._placement = names.place(model, stored)
        self._sources = find_sources(model, self._placement)
        self._experts = find_experts_sources(model, selection.experts, stored)
        self._float_layers = dict(selection.layers)
        for path, sources in self._experts.items():
            dtype = next(selection.experts[path].parameters()).dtype
            like = torch.nn.Linear(1, 1, device="meta", dtype=dtype)
            self._float_layers |= dict.fromkeys(map(names.layer_path, sources), like)
            self._sources |= sources
        # Half, which leaves the rest of one source shard's worth for the layer in hand.
        half = max(file.stat().st_size for file in files) // 2
        self._shard_bytes = min(half, _MAX_SHARD_BYTES) if len(files) > 1 else _MAX_SHARD_BYTES

    def obstacle(self) -> str | None:
        """Why the result would not be that of quantizing the model in memory."""
        if fused := self._selection.experts.keys() - self._experts.keys():
            return f"the experts of {min(fused)} are not stored one by one"
        found = {tensor.name for tensor in self._sources.values()}
        if reshaped := [tensor for tensor in self._placement.reshaped if tensor.name not in found]:
            return f"transformers stacks or splits tensor {reshaped[0].name} while loading"
        missing = self._saved_state().keys() - self._sources.keys()
        if made := [key for key in missing if names.layer_path(key) not in self._experts]:
            return f"transformers makes tensor {min(made)} while loading"
        parts = ("weight", "weight_scale")
        keys = (f"{path}.{part}" for path in self._float_layers for part in parts)
        if names.saved_paths(self._model, keys) is None:
            return "transformers would rename a layer's weight, but not its scales"
        return None

    def write(self, folder: Path, options: StreamOptions) -> None:
        """Writes the config and the tensors."""
        model = self._model
        tensors = converted_tensors(
            model,
            options,
            sources=self._sources,
            dtypes={key: empty.dtype for key, empty in self._saved_state().items()},
            float_layers=self._float_layers,
            rename=partial(revert_weight_conversion, model),
        )
        write_shards(folder, tensors, self._shard_bytes)
        model.config.dtype = dtype_name(model.dtype)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)

    def _saved_state(self) -> dict[str, Tensor]:
        state = self._model.state_dict()
        for key in self._model._keys_to_ignore_on_save or ():
            state.pop(key, None)
        return remove_tied_weights_from_state_dict(state, self._model)
