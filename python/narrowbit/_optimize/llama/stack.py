"""The forward pass of the model that holds the layers.

transformers' own code still makes the masks, the cache and the positions. It runs on a stand-in
for the model, whose layers hand each other a `Residual`, so that no addition is a pass of its own.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from narrowbit._optimize.block import fused_forward
from narrowbit._optimize.llama.architectures import is_known
from narrowbit._optimize.llama.layer import FusedLayer, Residual, normalize
from narrowbit._optimize.matching import has_hooks, has_own_forward, is_plain_call, stand_in

if TYPE_CHECKING:
    from narrowbit._optimize.llama.step import Step

_RECORDED = ("output_hidden_states", "output_attentions")
_MATCHING = threading.RLock()  # a changed layer's weights are merged again, by one thread


class StackForward:
    """Stands in `model.forward`. A copy has the same `cache_dtype`, and no graph."""

    __slots__ = ("_reference", "cache_dtype", "idle_steps")

    def __init__(self, model: nn.Module, cache_dtype: torch.dtype | None) -> None:
        self._reference = weakref.ref(model)  # so that `del` frees the weights
        self.cache_dtype = cache_dtype
        self.idle_steps: list[Step] = []

    def __call__(self, *arguments: Any, kept_tokens: int = 0, **options: Any) -> Any:
        model = self._model()
        is_recorded = any(options.get(name, getattr(model.config, name)) for name in _RECORDED)
        if not is_plain_call() or is_recorded or torch.is_grad_enabled():
            return type(model).forward(model, *arguments, **options)
        return self.run(model.layers, None, kept_tokens, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return StackForward, (self._model(), self.cache_dtype)

    @property
    def __signature__(self) -> inspect.Signature:
        model = self._model()
        return inspect.signature(type(model).forward.__get__(model))

    def _model(self) -> Any:
        if (model := self._reference()) is None:
            raise ReferenceError(
                "this is a shallow copy of an optimized model that is gone; use copy.deepcopy"
            )
        return model

    def layers(self) -> list[Any]:
        """Each layer's `FusedLayer`, or the layer itself where that has to be called."""
        model = self._model()
        return [_fused(layer) or layer for layer in model.layers][: model.config.num_hidden_layers]

    def run(
        self,
        layers: Iterable[Any],
        store: Any,
        kept_tokens: int,
        /,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """With a `store` for their keys and values, all of `layers` have to be fused.

        Unless `kept_tokens` is 0, the result may have only that many of the last tokens.
        """
        model = self._model()
        may_drop = _is_plain_norm(model.norm) and _is_stock(type(model).forward)
        last = model.config.num_hidden_layers - 1 if may_drop else None
        calls = [
            functools.partial(_run_layer, layer, store, kept_tokens if index == last else 0)
            for index, layer in enumerate(layers)
        ]
        fused = stand_in(model, layers=calls, norm=self.final_norm)
        return type(model).forward(fused, *arguments, **options)

    def final_norm(self, hidden: Residual | Tensor) -> Tensor:
        norm = self._model().norm
        if isinstance(hidden, Tensor):
            return cast(Tensor, norm(hidden))
        if not (_is_plain_norm(norm) and _is_beside(hidden.stream, norm.weight)):
            return cast(Tensor, norm(hidden.total()))
        return cast(Tensor, normalize(norm, hidden, None)[1][0])


def stack_forward(model: object) -> StackForward | None:
    forward = getattr(model, "__dict__", {}).get("forward")
    return forward if isinstance(forward, StackForward) else None


def keeping_tokens_hook(model: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Tells the stack how many tokens the head will take, if nothing else can see the others."""
    kept, stack = options.get("logits_to_keep"), model.model
    if not is_plain_call() or type(kept) is not int or kept <= 0 or "labels" in options:
        return None
    is_watched = has_hooks(model) or has_own_forward(model) or has_hooks(stack)
    if is_watched or not is_known(model, "ForCausalLM") or stack_forward(stack) is None:
        return None
    return (arguments, options | {"kept_tokens": kept}) if _is_stock(type(model).forward) else None


def _is_stock(method: Any) -> bool:
    """By where it and all that it wraps were written, which `functools.wraps` does not copy."""
    home = getattr(method, "__globals__", {}).get("__name__", "")
    inner = getattr(method, "__wrapped__", None)
    return home.startswith("transformers.") and (inner is None or _is_stock(inner))


def _is_plain_norm(norm: nn.Module) -> bool:
    return is_known(norm, "RMSNorm") and not (has_hooks(norm) or has_own_forward(norm))


def _fused(layer: nn.Module) -> FusedLayer | None:
    forward = fused_forward(layer)
    is_in_place = vars(layer).get("forward") is forward
    if forward is None or not is_in_place or has_hooks(layer):
        return None
    with _MATCHING:
        return cast(FusedLayer | None, forward.form())


def _run_layer(
    layer: Any, store: Any, kept_tokens: int, hidden: Residual | Tensor, **options: Any
) -> Any:
    if isinstance(hidden, Tensor):
        hidden = Residual(hidden.contiguous())
    # A layer is looked at only now, while a GPU works on the last one.
    fused = layer if isinstance(layer, FusedLayer) else _fused(layer)
    if fused is not None and _is_beside(hidden.stream, fused):
        return fused(hidden, store=store, kept_tokens=kept_tokens, **options)
    if isinstance(layer, FusedLayer):
        raise ValueError(
            f"generate: the embeddings are {hidden.stream.dtype} on {hidden.stream.device}, "
            f"but the optimized layers need {layer.dtype} on {layer.device}"
        )
    return layer(hidden.total(), **options)


def _is_beside(tensor: Tensor, other: Tensor | FusedLayer) -> bool:
    return tensor.dtype == other.dtype and tensor.device == other.device
