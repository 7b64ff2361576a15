"""Puts a fused form behind one block's `forward`, and steps aside whenever it does not apply."""

import inspect
import logging
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit._optimize.matching import (
    MismatchError,
    has_own_forward,
    is_plain_call,
    require,
    require_plain,
)
from narrowbit._optimize.snapshot import Snapshot

_log = logging.getLogger("narrowbit")
_ATTRIBUTE = "_fused_forward"
_BUILDING = threading.RLock()  # two threads must not merge the same layers at once


class FusedBlock(ABC):
    """Computes what one kind of block does. It may hold the block's parts, but not their tensors.

    Its constructor takes the block, and raises `MismatchError` unless that has the right structure.
    """

    # Takes the block, then the arguments of the block's own forward. Gives NotImplemented for
    # those that it does not apply.
    forward: Callable[..., Any]

    @abstractmethod
    def __init__(self, block: Any) -> None: ...

    @abstractmethod
    def verify(self, block: Any) -> float:
        """Hands a probe to `verification.verify`."""


class FusedForward:
    """Is an attribute of the block, since diffusers' hooks know blocks by their exact class."""

    # `functools.wraps`, with which hooks wrap this, would copy a `__dict__`.
    __slots__ = ("_block", "_form", "_kind", "_members", "_problem", "_snapshot", "_verified")

    def __init__(self, block: nn.Module, kind: type[FusedBlock]) -> None:
        # A cycle would keep a deleted model's weights until the next collection.
        self._block: Callable[[], Any] = weakref.ref(block)
        self._kind = kind
        self._members = type(block), vars(type(block))
        self.release()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        block = self._block()
        if block is None:
            raise RuntimeError(
                "this is a shallow copy of an optimized block that is gone; use copy.deepcopy"
            )
        if torch.compiler.is_compiling():  # it cannot look a method up on diffusers' classes
            owner, members = self._members
            if type(block) is owner and "forward" in members:
                return members["forward"](block, *arguments, **options)
        if is_plain_call() and (form := self.form()) and not self._needs_grad(arguments, options):
            result = form.forward(block, *arguments, **options)
            if result is not NotImplemented:
                return result
            _log.debug("%s runs unfused, for the sake of its arguments", type(block).__name__)
        return type(block).forward(block, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy matches, merges and verifies its own block when it is first called."""
        return FusedForward, (self._block(), self._kind)

    @property
    def __signature__(self) -> inspect.Signature:
        block = self._block()
        return inspect.signature(type(block).forward.__get__(block))

    def problem(self) -> str | None:
        """Why the block runs unfused, found anew, as a snapshot cannot see every patch."""
        self.release()
        self.form()
        return self._problem

    def form(self) -> FusedBlock | None:
        """The fused form of the block as it is now. It is a new object after any change."""
        if self._snapshot is None or not self._snapshot.is_current():
            # A graph would only record the copies that merge the weights.
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return None
            with _BUILDING:
                self._build()
        return self._form

    def release(self) -> None:
        """Lets go of the block's parts, which may have been replaced."""
        self._form: FusedBlock | None = None
        self._snapshot: Snapshot | None = None
        self._problem: str | None = None
        self._verified: object = None  # the dtypes and devices with which the form last agreed

    def _build(self) -> None:
        block, verified = self._block(), self._verified
        if self._snapshot is None or not self._snapshot.has_same_modules():
            verified = None
        self.release()
        try:
            require_plain(block)
            form = self._kind(block)
            placement = [(tensor.dtype, tensor.device) for tensor in block.parameters()]
            if placement != verified:
                form.verify(block)
            self._form, self._verified = form, placement
        except MismatchError as mismatch:
            self._problem = str(mismatch)
        except AttributeError as error:
            self._problem = f"it lacks a part: {error}"
        if self._problem is not None:
            _log.debug("%s runs unfused, as %s", type(block).__name__, self._problem)
        self._snapshot = Snapshot(block)

    def _needs_grad(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
        if not torch.is_grad_enabled():
            return False
        snapshot = self._snapshot
        return not snapshot or snapshot.has_trainable_tensors() or _has_grad((arguments, options))


def fuse(block: nn.Module, kind: type[FusedBlock]) -> None:
    """Raises `MismatchError` if the block runs unfused. One that was never fused stays as it is."""
    forward = fused_forward(block)
    if forward is None:
        require(not has_own_forward(block), "it has a hook or its own forward")
        forward = FusedForward(block, kind)
    if (problem := forward.problem()) is not None:
        raise MismatchError(problem)
    vars(block)[_ATTRIBUTE] = forward
    if not has_own_forward(block):  # or it is ours already, perhaps inside a hook
        vars(block)["forward"] = forward


def fused_forward(module: nn.Module) -> FusedForward | None:
    return vars(module).get(_ATTRIBUTE)


def _has_grad(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return any(map(_has_grad, value))
    return isinstance(value, Tensor) and value.requires_grad
