"""The only step of `quantize` that changes the model. It happens wholly or not at all."""

from typing import Any

from torch import nn

from narrowbit._calibration import Recipe
from narrowbit._nn.diffusers_models import diffusers_models
from narrowbit._selection.layers import Selection


def swap_in(
    model: nn.Module, selection: Selection, recipe: Recipe, built: dict[str, nn.Module]
) -> None:
    slots = [
        (model.get_submodule(parent), child, name)
        for name, aliases in selection.aliases.items()
        for parent, _, child in (alias.rpartition(".") for alias in aliases)
    ]
    pretrained = [inner for inner in model.modules() if hasattr(type(inner), "base_model_prefix")]
    holders: list[Any] = [*pretrained, *(inner.config for inner in pretrained)]
    holders += (inner for part in diffusers_models(model) for inner in part.modules())
    old_attributes = [(vars(holder), dict(vars(holder))) for holder in holders]
    new_values = [(model.get_parameter(name), own) for name, own in recipe.float_values.items()]
    old_values = [(parameter, parameter.data) for parameter, _ in new_values]
    try:
        for parameter, value in new_values:
            parameter.data = value
        for parent, child, name in slots:
            setattr(parent, child, built[name])
        if pretrained:
            # Imported here, as it loads transformers. Without the mark, `save_pretrained` would
            # write the codes under a float model's config.
            from narrowbit._checkpoint import mark_quantized

            mark_quantized(model)
        for part in diffusers_models(model):
            from narrowbit._quantize.diffusers_guards import guard

            guard(part)
    except BaseException:
        for parameter, value in old_values:
            parameter.data = value
        for parent, child, name in slots:
            parent._modules[child] = (selection.layers | selection.experts)[name]
        for attributes, old in old_attributes:
            attributes.clear()
            attributes.update(old)
        raise
