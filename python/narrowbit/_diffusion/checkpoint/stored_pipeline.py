"""The files of a pipeline: its index, and a folder for each component."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from narrowbit._checkpoint.files import Source, read_headers, read_json_object
from narrowbit._checkpoint.preprocessing import check_edited_files
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._checkpoint.validation import check_float_tensors
from narrowbit._diffusion.checkpoint.stored_model import STEM, StoredModel, model_class
from narrowbit._diffusion.components import is_denoiser
from narrowbit._diffusion.sources import INDEX

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")


@contextlib.contextmanager
def blaming(folder: Path) -> Iterator[None]:
    """A constructor trips over a bad config in any way, and a tokenizer with a plain Exception."""
    try:
        yield
    except (CheckpointError, ImportError, MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{folder} does not load: {error!r}") from error


@dataclass(frozen=True)
class Component:
    name: str
    library: str
    class_name: str
    folder: Path
    variant: str | None

    @property
    def source(self) -> Source:
        return Source(self.folder, variant=self.variant)

    @property
    def is_diffusers_model(self) -> bool:
        return self.library == "diffusers" and model_class(self.class_name) is not None

    @property
    def is_transformers_model(self) -> bool:
        found = self.library == "transformers" and getattr(transformers, self.class_name, None)
        return isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)

    @property
    def is_model(self) -> bool:
        """Whether narrowbit reads it. diffusers is left to load the others."""
        return self.is_diffusers_model or self.is_transformers_model

    @property
    def is_quantized(self) -> bool:
        config = self.folder / "config.json"
        return config.is_file() and bool(read_json_object(config).get("quantization_config"))

    def weight_files(self) -> list[Path]:
        return self.source.weight_files(STEM if self.is_diffusers_model else "model")

    def transformers_options(self) -> dict[str, Any]:
        """Its config may name the model that it was cut from, such as one with a head."""
        variant = {"variant": self.variant} if self.variant else {}
        return {"architectures": [self.class_name], **variant}


class StoredPipeline:
    """A hub id is downloaded, apart from the components that `options` replace."""

    def __init__(self, source: str | os.PathLike[str], /, **options: Any) -> None:
        name, variant = Source(source).name, options.get("variant")
        if not os.path.isdir(name):
            name = diffusers.DiffusionPipeline.download(name, use_safetensors=True, **options)
        self.folder = Path(name)
        self.index = read_json_object(self.folder / INDEX)
        self.kind = self._class(may_be_custom=bool(options.get("trust_remote_code")))
        self.components: dict[str, Component] = {}
        for key, entry in self.index.items():
            is_component = isinstance(entry, list) and [*map(type, entry)] == [str, str]
            if is_component and not key.startswith("_") and key not in options:
                self.components[key] = self._component(key, entry, variant)
        if variant and not any(each.variant for each in self.components.values()):
            raise FileNotFoundError(f"{self.folder} has no weights of variant {variant!r}")

    def _class(self, may_be_custom: bool) -> Any:
        """The base class would load an optional component anew, even though it is given one."""
        base, name = diffusers.DiffusionPipeline, self.index.get("_class_name")
        found = getattr(diffusers, name, None) if isinstance(name, str) else None
        if isinstance(found, type) and issubclass(found, base):
            return found
        if may_be_custom:
            return base
        raise CheckpointError(
            f"{self.folder / INDEX}: diffusers {diffusers.__version__} has no pipeline {name!r}"
        )

    def _component(self, name: str, entry: list[str], variant: str | None) -> Component:
        folder = self.folder / name
        if not folder.is_dir() and (self.folder / "scheduler_config.json").is_file():
            folder = self.folder  # the first pipelines were published without subfolders
        if not name.isidentifier() or not folder.is_dir():
            raise CheckpointError(f"{self.folder / INDEX} lists {name!r}, which has no folder")
        has_variant = variant and any(folder.glob(f"*.{variant}[.-]*"))
        return Component(name, entry[0], entry[1], folder, variant if has_variant else None)

    @property
    def models(self) -> dict[str, Component]:
        return {name: each for name, each in self.components.items() if each.is_model}

    def check_other_components(self) -> None:
        """Those that diffusers loads, and whose codes it could take for float weights."""
        for component in self.components.values():
            if component.is_model:
                continue
            check_edited_files(component.folder)
            if component.is_quantized:
                raise CheckpointError(
                    f"{component.folder} is quantized, but {component.class_name} is not a model "
                    "of diffusers or transformers"
                )
            check_float_tensors(
                tensor
                for file in component.folder.glob("*.safetensors")
                for tensor in read_headers([file]).values()
            )

    def default_dtype(self, component: Component) -> torch.dtype | None:
        """The dtype that a model needs in the place of its own, if any.

        Some publishers store an fp32 denoiser beside a 16-bit text encoder, and the two do not run
        together. A quantized pipeline was saved in dtypes that do.
        """
        models = self.models
        if not (component.is_diffusers_model and is_denoiser(component.name, component.class_name)):
            return None
        encoder = models.get("text_encoder")
        if encoder is None or any(each.is_quantized for each in models.values()):
            return None
        stored = {tensor.dtype for tensor in read_headers(encoder.weight_files()).values()}
        half = torch.bfloat16 if "BF16" in stored else torch.float16 if "F16" in stored else None
        return half if StoredModel(component.source).dtype == torch.float32 else None
