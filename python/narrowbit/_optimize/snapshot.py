"""Notices any change to a block, cheaply enough to ask on each call."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from narrowbit._nn.storage.base import Tensors
from narrowbit._optimize.matching import classes_of, helper_methods


def fingerprint(holders: Iterable[Mapping[str, Any]]) -> list[tuple[object, ...]]:
    """Where some modules' tensors are, without keeping them alive."""
    return [
        (tensor.data_ptr() if type(tensor) is nn.Parameter else id(tensor), tensor.dtype)
        for tensors in holders
        for tensor in tensors.values()
        if tensor is not None
    ]


class Snapshot:
    """Holds the block's parts, but neither the block nor a tensor. Take it after merging.

    The block's own hooks are not covered, as they stay in force around its forward.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block, self._type = weakref.ref(block), type(block)
        self._methods = helper_methods(type(block))
        self._replaced = self._methods & vars(block).keys()
        self._parts = [module for module in block.modules() if module is not block]
        self._types = list(map(type, self._parts))
        self._live: list[Mapping[Any, Any]] = [block._modules]
        for part in self._parts:
            self._live += vars(part), part._modules, part._forward_hooks, part._forward_pre_hooks
        processors = [vars(part)["processor"] for part in self._parts if "processor" in vars(part)]
        kinds = {self._type, *self._types, *map(type, processors)}
        self._live += map(vars, {base for kind in kinds for base in classes_of(kind)})
        self._copies = [dict(live) for live in self._live]
        self._tensors: list[Tensors] = [
            module._parameters for module in (block, *self._parts) if module._parameters
        ]
        self._fingerprint = fingerprint(self._tensors)

    def is_current(self) -> bool:
        return self.has_same_modules() and fingerprint(self._tensors) == self._fingerprint

    def has_same_modules(self) -> bool:
        """The same parts, with the same classes, methods, attributes and hooks."""
        block = self._block()
        if type(block) is not self._type or self._methods & vars(block).keys() != self._replaced:
            return False
        try:
            return self._live == self._copies and list(map(type, self._parts)) == self._types
        except (RuntimeError, ValueError):  # an attribute was replaced by an array
            return False

    def has_trainable_tensors(self) -> bool:
        return any(t is not None and t.requires_grad for own in self._tensors for t in own.values())
