"""One view of transformers' experts, which keep all their weights in two 3-D tensors."""

import copy
from typing import Any

from torch import Tensor, nn

from narrowbit.ops._arguments import FLOAT_DTYPES

# What checkpoints call an expert's gate, up and down projections.
Projections = tuple[str, str, str]
USUAL_PROJECTIONS: Projections = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PROJECTIONS: Projections = ("w1", "w3", "w2")

_WEIGHTS = ("gate_up_proj", "down_proj")
# transformers' flags, with the value that we cannot run.
_VARIANTS = (
    ("is_transposed", True, "its experts are transposed"),
    ("is_concatenated", False, "its experts interleave gate and up"),
    ("has_bias", True, "its experts have biases"),
    ("has_gate", False, "its experts have no gate"),
)


def is_float_experts(name: str, module: nn.Module) -> bool:
    own = module.parameters(recurse=False)
    is_quantized = hasattr(module, "scheme")
    return "expert" in name and not is_quantized and any(tensor.dim() == 3 for tensor in own)


def experts_obstacle(module: nn.Module) -> str | None:
    """Why three linear layers for each expert are not enough to stand in for `module`."""
    # Only a class that dispatches to transformers' implementations is known to compute the same.
    dispatches = hasattr(module, "is_concatenated") and hasattr(type(module).forward, "__wrapped__")
    if not dispatches or ("forward" in vars(module) and not hasattr(module, "_hf_hook")):
        return "its experts have their own forward"
    for flag, unsupported, reason in _VARIANTS:
        if getattr(module, flag) == unsupported:
            return reason
    if module.state_dict().keys() != set(_WEIGHTS) or any(True for _ in module.buffers()):
        return "its experts hold more than two weights"
    for weight in module.parameters():
        if type(weight.detach()) is not Tensor or weight.dtype not in FLOAT_DTYPES:
            return "its experts are not plain float16, bfloat16 or float32 tensors"
    return None


def matrices_of(module: nn.Module) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Views of each expert's gate, up and down weights."""
    gate_up, down = (module.get_parameter(name).detach() for name in _WEIGHTS)
    return list(zip(*gate_up.chunk(2, dim=1), down, strict=True))


def without_weights(module: nn.Module) -> Any:
    """A copy that keeps only what the activation between the two products needs."""
    shell = copy.copy(module)
    shell._parameters = {}
    for added_by_accelerate in ("forward", "_old_forward", "_hf_hook"):
        vars(shell).pop(added_by_accelerate, None)
    return shell


def projections_of(model: nn.Module) -> Projections:
    """The names under which the architecture's own checkpoints hold an expert's weights."""
    # Imported here, as it takes seconds. A model with such experts has done it already.
    from transformers import PreTrainedModel
    from transformers.conversion_mapping import get_model_conversion_mapping

    outermost = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    rules = [] if outermost is None else get_model_conversion_mapping(outermost)
    patterns = (pattern for rule in rules for pattern in rule.source_patterns)
    is_like_mixtral = any("experts.*.w1." in pattern for pattern in patterns)
    return MIXTRAL_PROJECTIONS if is_like_mixtral else USUAL_PROJECTIONS
