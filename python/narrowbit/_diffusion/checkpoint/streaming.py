"""Converts a float model or pipeline one tensor at a time, through models that hold no data."""

import math
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from narrowbit._calibration import Progress
from narrowbit._checkpoint.files import DTYPES, read_headers
from narrowbit._checkpoint.loading import load_empty
from narrowbit._checkpoint.saving import save_with
from narrowbit._checkpoint.streaming import Stream, StreamOptions
from narrowbit._checkpoint.streaming.tensors import converted_tensors
from narrowbit._checkpoint.writing import block_of
from narrowbit._diffusion.checkpoint.saving import write_model
from narrowbit._diffusion.checkpoint.stored_model import StoredModel
from narrowbit._diffusion.checkpoint.stored_pipeline import Component, StoredPipeline, blaming
from narrowbit._diffusion.components import choose
from narrowbit._diffusion.quantizing import Parts, quantize_parts, weights_of
from narrowbit._diffusion.report import PipelineReport
from narrowbit._diffusion.sources import INDEX
from narrowbit._file_names import ADAPTER_FILES
from narrowbit._nn import Scheme
from narrowbit._plan import Plan
from narrowbit._selection.layers import Selection

# Published folders hold the same weights in several forms, of which one is enough.
_OTHER_FORMS = ("*.bin", "*.bin.index*", "*.ckpt", "*.pt", "*.pth", "*.msgpack", "*.onnx*", "*.h5")


class ModelStream:
    """Quantize its `model`, which is not loaded, and then `write` it."""

    def __init__(self, stored: StoredModel, dtype: torch.dtype | None = None) -> None:
        self.model = stored.empty(dtype or stored.dtype)
        self._sources = stored.survey(self.model).placement.direct
        self._float_modules = dict(self.model.named_modules())
        self._dtypes = {key: empty.dtype for key, empty in self.model.state_dict().items()}
        if dtype is None:  # then it is what `load` would give: each tensor as it is stored
            self._dtypes = {
                key: DTYPES.get(self._sources[key].dtype, own) for key, own in self._dtypes.items()
            }

    def write(self, folder: Path, options: StreamOptions) -> None:
        tensors = converted_tensors(
            self.model,
            options,
            sources=self._sources,
            dtypes=self._dtypes,
            float_layers=self._float_modules,
        )
        write_model(self.model, folder, block_of(self.model, options.format, None), tensors)


class PipelineStream:
    """Components that stay float are copied as they are."""

    def __init__(
        self,
        stored: StoredPipeline,
        scheme: Scheme | Plan,
        skip: list[str] | None,
        include: list[str] | None,
    ) -> None:
        self._stored, self._scheme, models = stored, scheme, stored.models
        classes = {name: own.class_name for name, own in models.items()}
        self._choice = choose(classes, scheme, skip, include)
        self._streams: dict[str, ModelStream | Stream] = {}
        empty = {name: self._empty(models[name]) for name in self._choice.components}
        self._parts = Parts(empty)
        selection = self._parts.select(scheme, self._choice)
        self._all_float = empty.keys() - {path.partition(".")[0] for path in selection.aliases}
        for name in empty.keys() - self._streams.keys():
            files = models[name].weight_files()
            self._streams[name] = Stream(empty[name], files, _within(selection, name))
        self._totals = {
            name: weights_of(empty[name]) if name in empty else _stored_weights(component)
            for name, component in models.items()
        }

    def _empty(self, component: Component) -> Any:
        if component.is_transformers_model:
            with blaming(component.folder):
                return load_empty(component.folder, **component.transformers_options())
        dtype = self._stored.default_dtype(component)
        stream = self._streams[component.name] = ModelStream(StoredModel(component.source), dtype)
        return stream.model

    def obstacle(self) -> str | None:
        """Why the result would not be that of quantizing the pipeline in memory."""
        if self._all_float:
            return f"the plan leaves all of {min(self._all_float)} float"
        streams = (stream for stream in self._streams.values() if isinstance(stream, Stream))
        return next(filter(None, (stream.obstacle() for stream in streams)), None)

    def quantize(self, attention: str | None) -> PipelineReport:
        parts, scheme, choice = self._parts, self._scheme, self._choice
        return quantize_parts(
            parts, scheme, choice, self._totals, attention=attention, is_loaded=False
        )

    def write(
        self, folder: Path, *, format: str | None, device: torch.device, progress: Progress
    ) -> None:
        shutil.copyfile(self._stored.folder / INDEX, folder / INDEX)
        for name, component in self._stored.components.items():
            if name not in self._streams:
                progress("Copying the float components", 0, 0)
                _copy(component, folder / name)
        for name, stream in self._streams.items():
            options = StreamOptions(format, device, partial(progress, f"Quantizing {name}"))
            write = partial(stream.write, options=options)
            if isinstance(stream, Stream):
                model = self._parts.get_submodule(name)
                save_with(model, folder / name, lambda _: None, format=format, write_model=write)
            else:
                (folder / name).mkdir()
                write(folder / name)


def _within(selection: Selection, name: str) -> Selection:
    def own(named: dict[str, Any]) -> dict[str, Any]:
        paths = (path for path in named if path.startswith(f"{name}."))
        return {path.partition(".")[2]: named[path] for path in paths}

    return Selection(own(selection.layers), own(selection.experts))


def _stored_weights(component: Component) -> int:
    tensors = read_headers(component.weight_files()).values()
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _copy(component: Component, folder: Path) -> None:
    """Follows links, as a hub's cache is made of them, and leaves their permissions behind."""
    folder.mkdir()
    needed = component.weight_files() if component.is_model else None
    files = sorted(component.folder.rglob("*"))
    if component.folder / INDEX in files:  # it shares the pipeline's folder with the others
        own = "config.json" if needed else "scheduler_config.json"
        files = [component.folder / own, *(needed or ())]
    for file in files:
        is_weights = file.suffix == ".safetensors" and file.name not in ADAPTER_FILES
        is_unneeded = needed is not None and is_weights and file not in needed
        if not file.is_dir() and not is_unneeded and not any(map(file.match, _OTHER_FORMS)):
            target = folder / file.relative_to(component.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
