"""Decides which linear layers and experts are quantized, and why the others stay float."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from narrowbit._nn import Scheme
from narrowbit._nn.diffusers_models import is_diffusers_model, kept_in_fp32
from narrowbit._nn.float_experts import experts_obstacle, is_float_experts
from narrowbit._nn.float_layers import conversion_obstacle, is_finite, is_float_linear, weight_of
from narrowbit._nn.schemes import GROUP_SIZES
from narrowbit._nn.sharing import tied_modules
from narrowbit._selection.patterns import Names
from narrowbit._selection.sensitive import sensitive_modules
from narrowbit._selection.weight_readers import dtype_donors, weight_reader

SKIPPED = "named in `skip`"
OUTPUT_HEAD = "output head"
TIED = "tied weight"
ROUTER = "expert router"
SENSITIVE = "sensitive"
PLANNED = "by the plan"
# The reasons that are policy. Any other is a limit, of which the user is warned.
EXPECTED_REASONS = (SKIPPED, OUTPUT_HEAD, TIED, ROUTER, SENSITIVE, PLANNED)

_MAX_INT8_DEPTH = 131071  # kMaxInt8Depth of the core


@dataclass
class Selection:
    """Layers go by the first of their names; `aliases` has all the names of a shared one."""

    layers: dict[str, nn.Module] = field(default_factory=dict)
    experts: dict[str, nn.Module] = field(default_factory=dict)  # with 3-D weights
    aliases: dict[str, list[str]] = field(default_factory=dict)
    kept_float: dict[str, str] = field(default_factory=dict)
    sensitive: set[str] = field(default_factory=set)  # among a plan's candidates

    def add(self, layer: nn.Module, names: list[str]) -> None:
        (self.layers if is_float_linear(layer) else self.experts)[names[0]] = layer
        self.aliases[names[0]] = names


def select_layers(
    model: nn.Module,
    scheme: Scheme,
    skip: Iterable[str] | None,
    *,
    include: Iterable[str] | None = None,
    is_loaded: bool = True,
) -> Selection:
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped_names(list(modules), skip)
    # Of several reasons the last is reported, so policy comes last.
    reasons = {
        **dict.fromkeys(_dtype_sources(model), "the model's dtype is read from its weight"),
        **dict.fromkeys(_held_outside_tree(model), "a plain attribute also refers to it"),
        **dict.fromkeys(_sensitive(model, modules, include), SENSITIVE),
        **dict.fromkeys(tied_modules(model), TIED),
        **dict.fromkeys(_routers(modules), ROUTER),
        **dict.fromkeys(_output_heads(modules), OUTPUT_HEAD),
        **dict.fromkeys((modules[name] for name in skipped), SKIPPED),
    }
    selection = Selection()
    for layer, names in layer_names(model).items():
        if reason := reasons.get(layer) or scheme_limit(model, layer, names, scheme):
            selection.kept_float[names[0]] = reason
        else:
            for weight in _weights(layer) if is_loaded else ():
                _check_weight(names[0], weight)
            selection.add(layer, names)
    return selection


def layer_names(model: nn.Module) -> dict[nn.Module, list[str]]:
    """All the names of each float layer and experts module."""
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_float_linear(module) or is_float_experts(name, module):
            names[module].append(name)
    return names


def checked_entries(option: str, given: Iterable[str] | None) -> list[str]:
    if given is None:
        return []
    entries = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if entries is None or not all(isinstance(entry, str) for entry in entries):
        raise TypeError(
            f"quantize: `{option}` is {given!r}, but needs to be a list of names or globs"
        )
    return entries


def _matching(names: Iterable[str], entry: str) -> list[str]:
    globs = (entry, f"*.{entry}")
    return [name for name in names if name and any(fnmatchcase(name, glob) for glob in globs)]


def _sensitive(
    model: nn.Module, modules: dict[str, nn.Module], include: Iterable[str] | None
) -> set[nn.Module]:
    """An entry must match the layer itself, so that naming a block cannot take one unawares."""
    layers = set(filter(is_float_linear, sensitive_modules(model)))
    names = [name for name, module in modules.items() if module in layers]
    for entry in checked_entries("include", include):
        if not (matches := _matching(names, entry)):
            hint = f"such as {names[-1]!r}" if names else "and this model has none"
            raise ValueError(
                f"quantize: `include` has {entry!r}, but needs a pipeline's component, "
                f"or a sensitive layer, {hint}"
            )
        layers -= {modules[name] for name in matches}
    return layers


def _skipped_names(names: list[str], skip: Iterable[str] | None) -> set[str]:
    skipped: set[str] = set()
    entries = checked_entries("skip", skip)
    index = Names(names if entries else ())
    for entry in entries:
        if not (matches := index.covered_by(entry)):
            raise ValueError(
                f"quantize: `skip` has {entry!r}, which matches no module; "
                f"it needs a name such as {names[-1]!r}, the end of one, or a glob"
            )
        skipped.update(matches)
    return skipped


def _output_heads(modules: dict[str, nn.Module]) -> Iterator[nn.Module]:
    for name, module in modules.items():
        if name.rpartition(".")[2] == "lm_head":
            yield from module.modules()
        if not hasattr(type(module), "base_model_prefix"):
            continue
        if (head := getattr(module, "get_output_embeddings", lambda: None)()) is not None:
            yield head
        # A transformers task model is a base model and a head, such as `classifier` or `score`.
        if getattr(module, "base_model", module) is not module:
            yield from module.children()


def _routers(modules: dict[str, nn.Module]) -> Iterator[nn.Module]:
    for module in modules.values():
        children = dict(module.named_children())
        has_experts = any("expert" in name for name in children)
        for name, child in children.items():
            if "router" in name or (has_experts and name.rpartition("_")[2] == "gate"):
                yield from child.modules()


def _weights(layer: nn.Module) -> list[Tensor]:
    """The last size of each counts its inputs."""
    if is_float_linear(layer):
        return [weight_of(layer)]
    return [weight.detach() for weight in layer.parameters()]


def _dtype_sources(model: nn.Module) -> Iterator[nn.Module]:
    """Models take their first parameter's dtype, which must not be that of codes or scales."""
    for module in model.modules():
        has_dtype = isinstance(getattr(type(module), "dtype", None), property)
        for donor in [*dtype_donors(module), *([module] if has_dtype else [])]:
            for inner in donor.modules():
                if any(own.is_floating_point() for own in inner.parameters(recurse=False)):
                    if getattr(inner, "bias", None) is None:
                        yield inner
                    break
        if is_diffusers_model(module):  # its `dtype` passes over what it keeps in fp32
            kept = kept_in_fp32(module)
            names = (name for name, _ in module.named_parameters())
            first = next((name for name in names if not any(word in name for word in kept)), "")
            inner = module.get_submodule(first.rpartition(".")[0])
            if getattr(inner, "bias", None) is None:
                yield inner


def _held_outside_tree(model: nn.Module) -> Iterator[nn.Module]:
    """Layers in a plain list or dict, which would go on running after the swap."""
    for module in model.modules():
        for name, value in vars(module).items():
            if name == "_modules":
                continue
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, dict | list | tuple) else [value]:
                held = getattr(item, "__self__", item) if callable(item) else None
                if isinstance(held, nn.Module) and held is not module:
                    yield held


def scheme_limit(
    model: nn.Module, layer: nn.Module, names: list[str], scheme: Scheme
) -> str | None:
    if obstacle := (conversion_obstacle if is_float_linear(layer) else experts_obstacle)(layer):
        return obstacle
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    if any(getattr(layer, kind) for kind in hooks):
        return "it has hooks"
    for name in names:
        if reader := weight_reader(model, name, scheme):
            return f"{reader} uses its weight directly"
    return next(filter(None, (_size_limit(weight, scheme) for weight in _weights(layer))), None)


def _size_limit(weight: Tensor, scheme: Scheme) -> str | None:
    if weight.numel() == 0:
        return "its weight is empty"
    if scheme.fitted(weight.shape[-1]) is None:
        return f"{scheme.name} needs a multiple of {GROUP_SIZES[0]} inputs"
    is_integer = scheme.dtype == torch.int8 and scheme.activations != "float"
    if is_integer and weight.shape[-1] > _MAX_INT8_DEPTH:
        return f"an int32 sum of more than {_MAX_INT8_DEPTH} products could overflow"
    return None


def _check_weight(name: str, weight: Tensor) -> None:
    if weight.device.type not in ("cpu", "cuda"):
        offloaded = " (not loaded, or offloaded)" if weight.is_meta else ""
        raise ValueError(
            f"quantize: the weight of `{name}` is on device {weight.device}{offloaded}, "
            "but needs to be on a CPU or a CUDA device; load it there or name it in `skip`"
        )
    if not is_finite(weight):
        raise ValueError(
            f"quantize: the weight of `{name}` holds inf or NaN, but needs to be finite"
        )
