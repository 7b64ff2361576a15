"""Experts as checkpoints hold them: three linear layers each, where transformers has two tensors.

Loading gives the model those layers, so that every format reads and checks them like any other, and
stacks them at the end. Saving sees the stacks as layers again.
"""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    rename_source_key,
)

from narrowbit._checkpoint.files import FLOATS, StoredTensor
from narrowbit._checkpoint.problems import CheckpointError, about
from narrowbit._nn.expert_stack import can_stack
from narrowbit._nn.experts import QuantizedExperts
from narrowbit._nn.float_experts import (
    MIXTRAL_PROJECTIONS,
    USUAL_PROJECTIONS,
    Projections,
    experts_obstacle,
    is_float_experts,
    matrices_of,
)

# What the files hold below a module of experts, by the rest of each name: `0.up_proj.weight`.
Held = dict[str, StoredTensor]
SUBJECT = "tensors that are stacked or split"  # for `about`
_OF_AN_EXPERT = re.compile(r"(.*?experts)\.(\d+\..*)")


def held_by_expert(model: PreTrainedModel, stored: Mapping[str, StoredTensor]) -> dict[str, Held]:
    """By the paths of the modules of float experts whose weights the files hold one by one."""
    paths = {path for path, module in model.named_modules() if is_float_experts(path, module)}
    if not paths or not isinstance(model, PreTrainedModel):
        return {}
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    held: dict[str, Held] = {}
    for name, tensor in stored.items():
        if match := _OF_AN_EXPERT.fullmatch(rename_source_key(name, renamings, [])[0]):
            for path in paths.intersection(_spellings(model, match[1])):
                held.setdefault(path, {})[match[2]] = tensor
    return held


def separate(model: PreTrainedModel, path: str, held: Held) -> QuantizedExperts:
    """Gives each expert at `path` empty float layers, under the names that the files use."""
    module = model.get_submodule(path)
    if not matrices_of(module):
        raise next(iter(held.values())).error("is of an expert, but config.json has none")
    experts = QuantizedExperts(module, _projections_in(held), _empty_linear)
    model.set_submodule(path, experts)
    return experts


def check_float_experts(model: PreTrainedModel, stored: Mapping[str, StoredTensor]) -> None:
    """transformers stacks whatever experts it finds, in the order of their numbers."""
    for path, held in held_by_expert(model, stored).items():
        module, projections = model.get_submodule(path), _projections_in(held)
        if experts_obstacle(module) or not _used_projections(held).intersection(projections):
            continue
        wanted = {
            f"{expert}.{name}.weight": weight.shape
            for expert, weights in enumerate(matrices_of(module))
            for name, weight in zip(projections, weights, strict=True)
        }
        own_name, sibling = next(iter(held.items()))
        for name in sorted(wanted.keys() | held.keys()):
            in_files = sibling.name.removesuffix(own_name) + name
            with about(SUBJECT):
                if name not in held:
                    raise CheckpointError(f"{sibling.file}: tensor {in_files} is missing")
                if name not in wanted:
                    raise held[name].stray()
                held[name].check_header(FLOATS, wanted[name])


def separate_quantized(model: PreTrainedModel, stored: Mapping[str, StoredTensor]) -> None:
    """Separates the experts for which the files hold anything but float weights and biases."""
    for path, held in held_by_expert(model, stored).items():
        coded = [tensor for name, tensor in held.items() if not _is_plain(name, tensor)]
        if not coded:
            continue
        if obstacle := experts_obstacle(model.get_submodule(path)):
            raise coded[0].error(f"is quantized, which is not supported for {path}: {obstacle}")
        separate(model, path, held)


def quantized_experts(model: nn.Module) -> dict[str, QuantizedExperts]:
    return {path: m for path, m in model.named_modules() if isinstance(m, QuantizedExperts)}


def stackable_layers(model: nn.Module) -> Iterator[str]:
    """The paths of the experts' layers that loading will stack."""
    for path, experts in quantized_experts(model).items():
        modules = experts.named_modules(prefix=path)
        layers = {name: module for name, module in modules if isinstance(module, nn.Linear)}
        yield from layers if can_stack([*layers.values()]) else ()


def modules_as_stored(model: nn.Module) -> dict[str, nn.Module]:
    """`named_modules`, and an empty layer for each one that lies in a stack."""
    modules: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        modules[path] = module
        if isinstance(module, QuantizedExperts) and module.is_stacked:
            modules |= {f"{path}.{name}": layer for name, layer in module.stacked_layers()}
    return modules


def state_as_stored(model: nn.Module) -> dict[str, Tensor]:
    """`state_dict`, with the tensors of each stack's layers in the place of its own."""
    state: dict[str, Tensor] = model.state_dict()
    for path, experts in quantized_experts(model).items():
        if experts.is_stacked:
            for key in experts.state_dict():
                del state[f"{path}.{key}"]
            state |= {f"{path}.{key}": tensor for key, tensor in experts.stacked_state().items()}
    return state


def routers(modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """Those that are no `nn.Linear` here. vLLM takes them for one, and would quantize them."""
    for path, module in modules.items():
        weight = module._parameters.get("weight")
        is_beside_experts = f"{path.rpartition('.')[0]}.experts" in modules
        is_matrix = weight is not None and weight.dim() == 2
        if is_beside_experts and is_matrix and not isinstance(module, nn.Linear):
            yield path


def separate_paths(model: PreTrainedModel) -> set[str]:
    return {own for path in quantized_experts(model) for own in _spellings(model, path)}


def sparing(paths: set[str], rules: list[WeightTransform]) -> list[WeightTransform]:
    """Keeps transformers' `rules` from stacking the experts at these `separate_paths`."""
    if not paths:
        return rules
    spared = re.compile(rf"({'|'.join(map(re.escape, sorted(paths)))})\.\d")
    return [_Sparing.of(rule, spared) if type(rule) is WeightConverter else rule for rule in rules]


class _Sparing(WeightConverter):
    spared: re.Pattern[str] | None = None  # None in the reverse rule, which transformers makes

    @classmethod
    def of(cls, rule: WeightConverter, spared: re.Pattern[str]) -> "_Sparing":
        own = cls(rule._original_source_patterns, rule._original_target_patterns, rule.operations)
        own.scope_prefix, own.base_model_prefix = rule.scope_prefix, rule.base_model_prefix
        own.force_cpu, own.spared = rule.force_cpu, spared
        return own

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if self.spared and self.spared.match(source_key):
            return source_key, None
        return super().rename_source_key(source_key)


def _spellings(model: PreTrainedModel, path: str) -> set[str]:
    """A base model's files load below a task head, and the other way round."""
    prefix = f"{model.base_model_prefix}."
    return {path, prefix + path, path.removeprefix(prefix)}


def _used_projections(held: Held) -> set[str]:
    return {name.split(".")[1] for name in held}


def _projections_in(held: Held) -> Projections:
    is_like_mixtral = _used_projections(held).intersection(MIXTRAL_PROJECTIONS)
    return MIXTRAL_PROJECTIONS if is_like_mixtral else USUAL_PROJECTIONS


def _is_plain(name: str, tensor: StoredTensor) -> bool:
    return tensor.dtype in FLOATS and name.endswith((".weight", ".bias"))


def _empty_linear(like: Tensor) -> nn.Module:
    return nn.Linear(like.shape[1], like.shape[0], bias=False, device="meta", dtype=like.dtype)
