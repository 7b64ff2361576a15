"""Puts an empty `QuantizedLinear` in the place of each layer that a checkpoint quantizes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from transformers import PreTrainedModel

from narrowbit._checkpoint import names
from narrowbit._checkpoint.coding import Coding, Reading
from narrowbit._checkpoint.coding.steps import MisfitError
from narrowbit._checkpoint.description import Layer
from narrowbit._checkpoint.files import DTYPES, StoredTensor
from narrowbit._checkpoint.problems import CheckpointError, about
from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._nn.float_layers import conversion_obstacle, is_float_linear, weight_of
from narrowbit._selection.weight_readers import weight_reader
from narrowbit.ops._arguments import FLOAT_DTYPES


def linear_layers(model: PreTrainedModel, stored: Mapping[str, StoredTensor]) -> Iterator[Layer]:
    stored_layers = names.stored_layers(model, stored)
    for path, module in model.named_modules():
        if is_float_linear(module):
            stored_path, tensors = stored_layers.get(path, (path, {}))
            classes = tuple(cls.__name__ for cls in type(module).__mro__)
            shape = tuple(weight_of(module).shape)
            fused_rows = _fused_rows(model, path, shape[0])
            yield Layer(
                (path, stored_path), classes, shape, tensors, module.bias is not None, fused_rows
            )


def replace_layers(
    model: PreTrainedModel, layers: list[Layer], reading: Reading, file: Path
) -> dict[Layer, Coding]:
    """Returns the layers that it replaced. `file` is the config, for errors."""
    replaced = {}
    for layer in layers:
        path = layer.names[0]
        with about(path):
            try:
                if (coding := reading.coding_of(layer)) is None:
                    continue
                _check_replaceable(model, path, coding.scheme)
            except MisfitError as error:
                raise CheckpointError(
                    f"{file} quantizes {path}, which is not supported: {error}"
                ) from None
            put_placeholder(model, path, coding.scheme)
            replaced[layer] = coding
    if not replaced:
        raise CheckpointError(
            f"{file}: quantization_config targets none of the linear layers of "
            f"{type(model).__name__}"
        )
    return replaced


def put_placeholder(model: PreTrainedModel, path: str, scheme: Scheme) -> QuantizedLinear:
    module = model.get_submodule(path)
    weight = weight_of(module)
    empty = QuantizedLinear(
        weight.shape[1],
        weight.shape[0],
        module.bias is not None,
        scheme=scheme,
        device="meta",
        dtype=weight.dtype,
    )
    # An offloaded tensor stays on the meta device, where transformers would initialise it.
    for tensor in empty.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    model.set_submodule(path, empty)
    return empty


def fit_placeholder(empty: QuantizedLinear, tensors: Mapping[str, StoredTensor]) -> None:
    """Has the layer take its scales as they are stored, where its kernels do not mind."""
    # Loading casts to the placeholder's dtype, which would round int4's scales.
    scales = tensors.get("weight_scale")
    if scales and DTYPES.get(scales.dtype) in FLOAT_DTYPES and not empty._storage.scales_are_fp32:
        empty.weight_scale.data = empty.weight_scale.data.to(DTYPES[scales.dtype])
    if empty.scheme.packing is None:  # so that a layer on disk can be read from the checkpoint
        for name, own in empty.named_parameters():
            if name.endswith(("_scale", "_zero_point")):
                own.data = own.data.reshape(tensors[name].shape)


def restore_shapes(layer: QuantizedLinear) -> None:
    """Undoes `fit_placeholder`'s shapes once the layer is loaded, unless it is offloaded."""
    usual = QuantizedLinear(
        layer.in_features, layer.out_features, False, scheme=layer.scheme, device="meta"
    )
    for name, empty in usual.named_parameters():
        if not (own := layer.get_parameter(name)).is_meta:
            own.data = own.data.reshape(empty.shape)


def is_tied(model: PreTrainedModel, path: str) -> bool:
    """Works before loading, when the tensors are not yet shared."""
    tied = getattr(model, "all_tied_weights_keys", {})
    return f"{path}.weight" in (*tied, *tied.values())


def _check_replaceable(model: PreTrainedModel, path: str, scheme: Scheme) -> None:
    """Other writers quantize layers that only work because their loader decodes the weight."""
    if is_tied(model, path):
        raise MisfitError("its weight is tied to another")
    if reader := weight_reader(model, path, scheme):
        raise MisfitError(f"{reader} uses its weight directly")
    if obstacle := conversion_obstacle(model.get_submodule(path)):
        raise MisfitError(obstacle)


def _fused_rows(model: PreTrainedModel, path: str, rows: int) -> tuple[int, ...]:
    parent, _, name = path.rpartition(".")
    shares: tuple[int, ...] = (1, 1) if name == "gate_up_proj" else ()
    # Older architectures, which lack this attribute, interleave their projections.
    groups = getattr(model.get_submodule(parent), "num_key_value_groups", None)
    if name == "qkv_proj" and isinstance(groups, int):
        shares = (groups, 1, 1)
    sizes = tuple(rows * share // sum(shares) for share in shares)
    return sizes if sum(sizes) == rows else ()
