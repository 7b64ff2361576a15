"""Loads a quantized checkpoint under transformers' tensor parallelism.

transformers would shard each of a layer's tensors as if it were a float weight. So it sees
stand-ins without parameters, and we load those layers once it has settled its plan.
"""

import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from narrowbit._checkpoint.contents import Contents
from narrowbit._checkpoint.conversions import Conversions, read_layer
from narrowbit._checkpoint.experts import quantized_experts
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._nn import SCHEMES, QuantizedLinear
from narrowbit._nn.sharded import ShardedLinear
from narrowbit._selection.weight_readers import weight_reader
from narrowbit.ops._arguments import FLOAT_DTYPES

# For each of transformers' styles: whether the input comes in shares, and the output must be whole.
_STYLES = {
    "colwise": (False, False),
    "colwise_gather_output": (False, True),
    "colwise_rep": (False, True),
    "rowwise": (True, True),
    "rowwise_split_input": (False, True),
    "rowwise_rep": (False, True),
}
_WHOLE_STYLES = (None, "replicate")
_OTHER_SIZES = ("fsdp_size", "pp_size", "ep_size", "dp_replicate_size")


class _StandIn(nn.Module):
    def __init__(self, layer: QuantizedLinear, tensors: dict[str, Any]) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        # Past `Module.__setattr__`, which would register them. Initializers look for the last two.
        vars(self).update(layer=layer, tensors=tensors, weight=layer.weight, bias=layer.bias)


def is_requested(model: PreTrainedModel) -> bool:
    """Raises if another kind of parallelism is."""
    config = getattr(model.config, "distributed_config", None)
    others = [name for name in _OTHER_SIZES if (getattr(config, name, None) or 1) > 1]
    others += ["enable_expert_parallel"] if getattr(config, "enable_expert_parallel", False) else []
    if others:
        raise ValueError(
            f"`distributed_config` sets {others[0]}, but a quantized model takes only tp_size"
        )
    return (getattr(config, "tp_size", None) or 1) > 1


def hold_back(model: PreTrainedModel, contents: Contents) -> Conversions:
    """Puts the stand-ins in place, and returns the rules that keep their tensors from loading."""
    for path in quantized_experts(model):  # its plan would add up a whole result for each process
        raise _refusal(path, "its experts are quantized")
    direct = contents.placement.direct
    for path, layer in quantized_layers(model).items():
        own = {
            name: direct[key] for name in layer.state_dict() if (key := f"{path}.{name}") in direct
        }
        model.set_submodule(path, _StandIn(layer, own))
    for key, parameter in model.named_parameters():
        if parameter.dtype not in FLOAT_DTYPES:
            raise _refusal(key.rpartition(".")[0], "it is quantized, and is not a linear layer")
    conversions = Conversions(contents.placement.renamed)
    held = [tensor for layer in contents.codings for tensor in layer.tensors.values()]
    conversions.drop(model, [*held, *contents.idle.values(), *contents.zeros.values()])
    return conversions


def shard_layers(model: PreTrainedModel) -> None:
    """Replaces the stand-ins, if there are any, reading one layer at a time."""
    stand_ins = {path: own for path, own in model.named_modules() if isinstance(own, _StandIn)}
    if not stand_ins:
        return
    mesh: Any = model._device_mesh
    group, device = mesh.get_group("tp" if mesh.ndim > 1 else None), model.device
    styles = {path: _checked_style(model, path, group.size()) for path in stand_ins}
    for path, stand_in in stand_ins.items():
        layer = _loaded(stand_in, styles[path], group, device)
        model.set_submodule(path, layer.train(stand_in.training))


def _loaded(stand_in: Any, style: str | None, group: Any, device: torch.device) -> QuantizedLinear:
    empty, tensors = stand_in.layer, read_layer(stand_in.layer, stand_in.tensors)
    sizes = empty.in_features, empty.out_features
    whole = QuantizedLinear(*sizes, empty.bias is not None, scheme=empty.scheme, device="meta")
    # The placeholder has taken the shapes that its scales have in the files.
    tensors = {name: tensors[name].reshape(own.shape) for name, own in whole.state_dict().items()}
    if style not in _STYLES:
        copies = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
        whole.load_state_dict(copies, assign=True)
        return whole
    gathers_input, gathers_output = _STYLES[style]
    return ShardedLinear(
        whole,
        tensors,
        device=device,
        group=group,
        gathers_input=gathers_input,
        gathers_output=gathers_output,
    )


def check_whole(model: PreTrainedModel) -> None:
    if any(isinstance(module, ShardedLinear) for module in model.modules()):
        raise ValueError(
            "save: model is sharded over processes; load it in one process, or copy its checkpoint"
        )


def _checked_style(model: PreTrainedModel, path: str, processes: int) -> Any:
    """A function of the config alone, so that all processes refuse together."""
    pattern = re.sub(r"\.\d+(?=\.|$)", ".*", path)
    if rules := [rule for rule in model.tp_plan if rule.startswith(f"{pattern}.")]:
        raise _refusal(path, f"the plan's rule {rules[0]} is for one of its tensors")
    # Such a style adds up the processes' outputs, or gives each its own experts.
    if rules := [rule for rule in model.tp_plan if pattern.startswith(f"{rule}.")]:
        raise _refusal(path, f"the plan's rule {rules[0]} is for a module around it")
    if (style := model.tp_plan.get(pattern)) in _WHOLE_STYLES:
        return style
    if style not in _STYLES:
        raise _refusal(path, f"its style is {style}, but needs to be one of {', '.join(_STYLES)}")
    layer: Any = model.get_submodule(path)
    gathers_input, gathers_output = _STYLES[style]
    for size in (layer.out_features, layer.in_features if gathers_input else 0):
        if size % processes:
            raise _refusal(path, f"{processes} processes cannot share {size} features equally")
    head = getattr(model.get_submodule(path.rpartition(".")[0]), "head_dim", None)
    if not gathers_output and isinstance(head, int):
        heads, rest = divmod(layer.out_features, head)
        if heads % processes and not rest:
            raise _refusal(path, f"{processes} processes cannot share {heads} head(s) equally")
    # A share has a shape of its own, as packed codes have.
    if reader := weight_reader(model, path, SCHEMES["nf4"]):
        raise _refusal(path, f"{reader} uses its weight's shape")
    return style


def _refusal(path: str, reason: str) -> ValueError:
    return ValueError(f"tensor parallelism cannot shard {path}: {reason}")
