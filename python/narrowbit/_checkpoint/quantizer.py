"""The quantizer through which transformers loads and saves our layers."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from narrowbit._attention.saved import record_choice
from narrowbit._checkpoint import conversions, experts, guards, on_load, parallel, quark, writing
from narrowbit._checkpoint.configs import METHOD, NarrowbitConfig, StoredConfig, stored_block
from narrowbit._checkpoint.contents import survey
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._checkpoint.origin import Origin, origin_of, remember
from narrowbit._checkpoint.placeholders import restore_shapes
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._checkpoint.validation import check_complete, check_values
from narrowbit._heap import release_freed_memory

register_quantization_config(METHOD)(StoredConfig)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """One loads a model, and then hands it to another, which keeps only what saving needs."""

    format: str | None = None  # to save in
    origin: Origin | None = None

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        is_float = not options.pop("pre_quantized", True)
        if is_float and not isinstance(quantization_config, NarrowbitConfig):
            raise ValueError(
                "`quantization_config` needs to be a narrowbit.NarrowbitConfig for a float model"
            )
        # Or transformers would cast each weight to the dtype of its codes for us.
        super().__init__(quantization_config, pre_quantized=True, **options)

    @property
    def is_trainable(self) -> bool:
        return True  # through adapters

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def refuses_casts(self) -> bool:
        return self.origin is not None and self.origin.method == quark.METHOD

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Runs before `save_pretrained` writes the config, so that never describes stale layers."""
        parallel.check_whole(model)
        block, state = writing.files_of(model, self.format, self.origin)
        _set_block(model, block)
        return state, {}

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        """Runs again once a map such as "auto" has been worked out."""
        self._device_map = device_map
        if hasattr(self, "_conversions"):
            self._conversions.device_map = device_map

    def update_weight_conversions(
        self, rules: list[WeightTransform], *model: Any
    ) -> list[WeightTransform]:
        if not hasattr(self, "_conversions"):
            return rules
        return experts.sparing(self._separate_experts, rules) + self._conversions.rules()

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        files, config = options["checkpoint_files"], self.quantization_config
        _check_source(model, files)
        model.quantization_method = METHOD  # PEFT would take another name for its package's layers
        self._kept_in_fp32 = model._get_dtype_plan(torch.get_default_dtype())  # the load dtype
        self._folder = Path(files[0]).parent
        with torch.device("cpu"):  # transformers has made "meta" the default
            if isinstance(config, NarrowbitConfig):
                if parallel.is_requested(model):
                    raise ValueError(
                        "NarrowbitConfig does not support tensor parallelism; "
                        "run `narrowbit quantize`, and load its result"
                    )
                self._conversions = on_load.prepare(model, config, files)
            else:
                self._conversions = self._prepare(model, stored_block(config), files)
        self._conversions.device_map = self._device_map
        self._separate_experts = experts.separate_paths(model)
        self._wanted = {key: (t.shape, t.dtype) for key, t in model.state_dict().items()}

    def _prepare(
        self, model: PreTrainedModel, block: Any, files: list[str]
    ) -> conversions.Conversions:
        contents = survey(model, block, files)
        check_complete(model, contents.placement, files)
        check_values(model, contents)
        self.origin = remember(contents)
        for what in contents.unapplied:
            warnings.warn(
                f"{self._folder / 'config.json'}: narrowbit does not apply the {what}, "
                "so results will differ from the producer's",
                stacklevel=1,
            )
        if parallel.is_requested(model):
            return parallel.hold_back(model, contents)
        return conversions.for_checkpoint(model, contents)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        """Corrects what transformers does to tensors when a quantizer is active.

        Some releases leave a renamed tensor in its stored dtype, and all cast the fp8 codes of a
        layer that the architecture keeps in fp32, and make scales trainable.
        """
        layers = quantized_layers(model)
        for key, tensor in model.state_dict(keep_vars=True).items():
            shape, dtype = self._wanted[key]
            if tensor.shape != shape:  # only a stacked or split tensor gets this far
                raise CheckpointError(
                    f"{self._folder}: the tensors that make up {key} have shape "
                    f"{list(tensor.shape)}, but config.json needs {list(shape)}"
                )
            path, _, name = key.rpartition(".")
            if path not in layers and any(part in key for part in self._kept_in_fp32):
                dtype = torch.float32
            if tensor.dtype != dtype:
                tensor.data = tensor.data.to(dtype)
            if path in layers and name != "bias":
                tensor.requires_grad_(False)
        for layer in layers.values():
            restore_shapes(layer)
        parallel.shard_layers(model)
        del self._conversions, layers  # or each expert's layers would outlive their stacking
        for own in experts.quantized_experts(model).values():
            own.stack()
            release_freed_memory()
        mark_quantized(model)


def mark_quantized(model: torch.nn.Module, format: str | None = None) -> None:
    """Makes `save_pretrained` describe the quantized layers, on each transformers model within.

    Without this it writes the codes under a float model's config, and they load as garbage.
    """
    guards.install()
    described: dict[torch.nn.Module, Origin | None] = {}
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and quantized_layers(module):
            quantizer = Quantizer(StoredConfig(quant_method=METHOD))
            quantizer.format, quantizer.origin = format, described.get(module, origin_of(module))
            # An inner model's config is the outer one's, or a part of it.
            if module not in described:
                # Schemes that no format holds together still run. Saving them raises.
                with contextlib.suppress(CheckpointError):
                    _set_block(module, writing.block_of(module, format, quantizer.origin))
                described |= dict.fromkeys(module.modules(), quantizer.origin)
            module.hf_quantizer = quantizer  # type: ignore[assignment]
            # Or flash attention would cast fp32 queries to the dtype of the first layer's codes.
            module.config._is_quantized = True
            # Under this flag, which only it reads, PEFT's prepare_model_for_kbit_training turns
            # checkpointing on and leaves 16-bit tensors alone, as our fastest kernels need.
            module.hqq_quantized = True  # type: ignore[assignment]


def take_blocks(config: PreTrainedConfig) -> list[object]:
    """Removes and returns the quantization blocks of a config and its parts, outermost first."""
    own = vars(config).pop("quantization_config", None)
    parts = [part for name in config.sub_configs if (part := getattr(config, name, None))]
    inner = [block for part in parts for block in take_blocks(part)]
    return inner if own is None else [own, *inner]


def _set_block(model: PreTrainedModel, block: dict[str, Any]) -> None:
    take_blocks(model.config)
    record_choice(model)
    model.config.quantization_config = block


def _check_source(model: PreTrainedModel, files: list[str] | None) -> None:
    """`narrowbit.load` refuses these sooner, but `from_pretrained` comes here directly."""
    if not files or not files[0].endswith(".safetensors"):
        source = files[0] if files else "`state_dict`"
        raise CheckpointError(f"{source} is not supported; narrowbit reads only safetensors")
