"""How config.json keeps the choice of attention: "int8", or that for each of some modules."""

from typing import Any

from torch import nn

from narrowbit._attention import diffusion, models, single_modules
from narrowbit._attention.models import CHOICES, IMPLEMENTATION, SAVED_FIELD
from narrowbit._nn.diffusers_models import is_diffusers_model
from narrowbit._parsing import check_version

SavedChoice = str | dict[str, str] | None
# Of the keys that narrowbit adds to config.json. Files without it are of version 1.
_VERSION_FIELD, _VERSION = "narrowbit_format_version", 1


def saved_choice(model: nn.Module) -> SavedChoice:
    """For one transformers or diffusers model."""
    if is_diffusers_model(model):
        modules = diffusion.attention_modules(model)
        names = [name for name, module in modules.items() if diffusion.is_redirected(module)]
        is_whole = bool(names) and len(names) == len(modules)
    else:
        modules = models.attention_blocks(model)
        names = [name for name, module in modules.items() if single_modules.is_switched(module)]
        is_whole = all(map(single_modules.is_switched, models.pretrained_parts(model)))
    return "int8" if is_whole else dict.fromkeys(names, "int8") or None


def saved_fields(choice: SavedChoice) -> dict[str, Any]:
    return {} if choice is None else {SAVED_FIELD: choice, _VERSION_FIELD: _VERSION}


def take_choice(fields: dict[str, Any]) -> Any:
    """Removes what `saved_fields` added to a config's fields, and returns the choice, unchecked."""
    check_version(_VERSION_FIELD, fields.pop(_VERSION_FIELD, 1), _VERSION)
    return fields.pop(SAVED_FIELD, None)


def check_saved(choice: object) -> None:
    """All that can be checked without the model."""
    values = list(choice.values()) if isinstance(choice, dict) else [choice]
    if choice is not None and not (values and all(value in CHOICES for value in values)):
        raise ValueError(
            f"{SAVED_FIELD} is {choice!r}, but needs to be 'int8', "
            "or to map the names of attention modules to that"
        )


def apply_saved(model: nn.Module, choice: SavedChoice) -> None:
    if choice is None:
        return
    names = list(choice) if isinstance(choice, dict) else None
    models.check_blocks(SAVED_FIELD, model, names or ())
    models.switch(model, names)


def record_choice(model: Any) -> None:
    """Makes a transformers model's config say which modules now use our attention."""
    take_choice(vars(model.config))
    vars(model.config).update(saved_fields(saved_choice(model)))


def restore_choice(config: Any) -> None:
    """Applies a saved choice, unless the caller has named an implementation.

    One for single modules needs the model, so it stays in the config for `apply_saved`.
    """
    choice = take_choice(vars(config))
    if choice is None or config._attn_implementation is not None:
        return
    check_saved(choice)
    if isinstance(choice, dict):
        vars(config).update(saved_fields(choice))
    else:
        config._attn_implementation = IMPLEMENTATION
