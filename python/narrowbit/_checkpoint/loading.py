"""`narrowbit.load`."""

import logging
import os
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops
from transformers.modeling_utils import load_state_dict

from narrowbit._attention.models import SAVED_FIELD
from narrowbit._attention.saved import SavedChoice, apply_saved, restore_choice
from narrowbit._checkpoint.config_file import read_config_file
from narrowbit._checkpoint.configs import NarrowbitConfig, QuarkConfig, in_disguise
from narrowbit._checkpoint.experts import check_float_experts
from narrowbit._checkpoint.files import (
    DTYPES,
    FLOATS,
    Source,
    StoredTensor,
    common_place,
    read_headers,
    read_json_object,
)
from narrowbit._checkpoint.formats import read_block
from narrowbit._checkpoint.problems import CheckpointError
from narrowbit._checkpoint.quantizer import take_blocks
from narrowbit._checkpoint.validation import check_float_tensors

_log = logging.getLogger("narrowbit")
_SHARED_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_FROM_MODEL_CONFIG: dict[str, Any] = {"config_file_name": "config.json", "_from_model_config": True}
# What a model's constructor raises over a bad value, without the file's name.
_NAMELESS_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
)
_REFUSED_OPTIONS = {
    "config": "pass the values to change as keywords",
    "gguf_file": "narrowbit reads only safetensors",
    "state_dict": "narrowbit reads only safetensors",
    "output_loading_info": "a missing tensor is an error",
}


def load(source: str | os.PathLike[str], **from_pretrained_options: Any) -> PreTrainedModel:
    """Loads a transformers model from a folder or a hub id, with the class that its config names.

    Quantized layers go straight into `QuantizedLinear`; a float checkpoint gives a float model,
    unless `quantization_config` is a `NarrowbitConfig`.
    Options such as `dtype` and `device_map` are those of `from_pretrained`. A checkpoint that is
    damaged, or needs something that narrowbit lacks, raises `ValueError`.
    """
    return _load(source, from_pretrained_options, is_empty=False)


def load_empty(source: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """Loads a float checkpoint onto the meta device, from its headers alone.

    The model has the names, dtypes and ties that `load` would give it.
    """
    # Newer releases look for hub kernels by default, and fail on that device.
    options |= {"device_map": {"": "meta"}, "use_kernels": False}
    return _load(source, options, is_empty=True)


def _load(source: str | os.PathLike[str], given: dict[str, Any], is_empty: bool) -> PreTrainedModel:
    options = {"trust_remote_code": False, **given}
    _check_options(options)
    requested = options.pop("quantization_config", None)
    files = Source(source, **options)
    config_file = files.config_file()
    has_adapter = files.has_adapter()
    if has_adapter and is_empty:
        raise ValueError(
            f"{files.name} holds a PEFT adapter, which the checkpoint would not; merge it into the "
            "float model first, or move it away to quantize the model without it"
        )
    config, options = read_config(files.name, config_file, options)
    attention = getattr(config, SAVED_FIELD, None)

    block = next(iter(take_blocks(config)), None)
    _check_requested(requested, block, files.name)
    if isinstance(requested, NarrowbitConfig):
        options["quantization_config"] = requested
    if block is not None:
        read_block(block, config_file)  # refuse before the weights are downloaded
        config.quantization_config = in_disguise(block)
    if generation_file := files.find("generation_config.json"):
        check_generation_config(generation_file)
    weight_files = files.weight_files()
    stored = read_headers(weight_files)
    if block is None:
        check_float_tensors(stored.values())

    # We name the mismatched tensor ourselves, where transformers only points to its log.
    forgiving = options.pop("ignore_mismatched_sizes", False)
    options |= {"use_safetensors": True, "ignore_mismatched_sizes": True}
    if is_empty:  # given the files, transformers would keep a few pages of each tensor mapped
        parts = (load_state_dict(file, map_location="meta") for file in map(str, weight_files))
        options["state_dict"] = {name: tensor for part in parts for name, tensor in part.items()}
    try:
        model, report = model_class(config, options["trust_remote_code"]).from_pretrained(
            None if is_empty else files.name, config=config, output_loading_info=True, **options
        )
    except _NAMELESS_ERRORS:
        # If the config or an expert is the cause, say so in its place.
        if not options["trust_remote_code"]:
            empty = empty_model(config, stored, config_file)
            check_float_experts(empty, stored if block is None else {})
        raise
    check_float_experts(model, stored)
    switch_attention(model, attention, config_file)
    if is_empty:
        model.name_or_path = files.name
        if model.can_generate():
            model.generation_config = GenerationConfig.from_pretrained(
                files.name, **({} if generation_file else _FROM_MODEL_CONFIG)
            )
    if not forgiving:
        _check_report(report, common_place(weight_files))
    if has_adapter and not getattr(model, "peft_config", None):
        _log.warning(
            "%s holds an adapter, which is not applied unless peft is installed", files.name
        )
    # The commands silence transformers' own report.
    if unused := sorted(report["unexpected_keys"]):
        _log.warning("%s does not use tensor %s%s", type(model).__name__, unused[0], _more(unused))
    return cast(PreTrainedModel, model)


def _check_options(options: dict[str, Any]) -> None:
    for option, reason in _REFUSED_OPTIONS.items():
        if options.get(option) not in (None, False):
            raise ValueError(f"load does not take {option}=: {reason}")
        options.pop(option, None)
    if options.get("use_safetensors") is False:
        raise ValueError("load does not take use_safetensors=False: it reads only safetensors")


def _check_requested(requested: object, block: object, name: str) -> None:
    if isinstance(requested, NarrowbitConfig):
        if block is not None:
            raise ValueError(f"{name} is quantized already; start from the float model")
    elif requested is not None and not (
        isinstance(requested, QuarkConfig) and requested.to_dict() == block
    ):
        raise ValueError(
            "load does not take quantization_config=: the checkpoint's own is used, "
            "or a NarrowbitConfig for a float one"
        )


def read_config(
    name: str, file: Path, options: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Returns the config with the options that are its fields applied, and the other options."""
    if "transformers_weights" in read_config_file(file):
        raise CheckpointError(f"{file}: transformers_weights is not supported")
    kept = {key: options[key] for key in (*_SHARED_OPTIONS, "dtype") if key in options}
    overrides = {key: value for key, value in options.items() if key != "dtype"}
    try:
        config, rest = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **overrides)
        restore_choice(config)
    except Exception as error:  # each config class validates in its own way
        raise CheckpointError(f"{file}: {' '.join(str(error).split())}") from error
    rest.pop("name_or_path", None)
    return config, rest | kept


def check_generation_config(file: Path) -> None:
    """transformers would go on without a broken one's stop tokens."""
    content = read_json_object(file)
    try:
        GenerationConfig.from_dict(content)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{file}: {' '.join(str(error).split())}") from error


def model_class(config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    for architecture in config.architectures or ():
        if trust_remote_code:
            for auto_class, reference in getattr(config, "auto_map", {}).items():
                if str(reference).endswith(f".{architecture}"):
                    return getattr(transformers, auto_class)
        named = getattr(transformers, architecture, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel):
            return named
    # A config that names no class we know. A wrong guess shows as missing tensors.
    kind = type(config)
    if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


def empty_model(
    config: PreTrainedConfig, stored: dict[str, StoredTensor], config_file: Path
) -> PreTrainedModel:
    floats = (DTYPES[tensor.dtype] for tensor in stored.values() if tensor.dtype in FLOATS)
    dtype = config.dtype or next(floats, torch.float32)
    kind = model_class(config, trust_remote_code=False)
    build = kind._from_config if issubclass(kind, PreTrainedModel) else kind.from_config
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            model: PreTrainedModel = build(config, dtype=dtype)
    except Exception as error:  # a constructor trips over a bad value in any way
        raise CheckpointError(f"{config_file} describes no model: {error!r}") from error
    switch_attention(model, getattr(config, SAVED_FIELD, None), config_file)
    # `load` requires every tensor, whichever class the config names.
    model.config.architectures = [type(model).__name__]
    return model


def switch_attention(model: torch.nn.Module, choice: SavedChoice, config_file: Path) -> None:
    try:
        apply_saved(model, choice)
    except ValueError as error:
        raise CheckpointError(f"{config_file}: {error}") from error


def _check_report(report: dict[str, Any], where: Path) -> None:
    """transformers fills a missing or misshapen tensor with random numbers."""
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{where}: tensor {missing[0]} is missing{_more(missing)}")
    if report["mismatched_keys"]:
        key, found, needed = min(report["mismatched_keys"])
        raise CheckpointError(
            f"{where}: tensor {key} has shape {list(found)}, but config.json needs {list(needed)}"
        )


def _more(names: list[str]) -> str:
    return f" (and {len(names) - 1} more)" if len(names) > 1 else ""
