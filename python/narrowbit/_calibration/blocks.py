"""Records how a model calls its blocks, so that one block at a time can be run on all the data.

An argument that is the previous block's output is not kept, but computed again in its turn. For a
stack of blocks, the record is therefore little more than the first one's input.
"""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from narrowbit._calibration.even_sample import EvenSample
from narrowbit._calibration.inputs import Batch


def blocks_of(model: nn.Module, layers: Collection[str]) -> dict[str, list[str]]:
    """The layers of each element of an outermost list of modules. Any other is a block itself."""
    blocks: dict[str, list[str]] = {}
    for name in layers:
        parts = name.split(".")
        paths = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        elements = (
            path
            for above, path in itertools.pairwise(paths)
            if isinstance(model.get_submodule(above), nn.ModuleList | nn.Sequential)
            and not isinstance(model.get_submodule(path), nn.ModuleList | nn.ModuleDict)
        )
        blocks.setdefault(next(elements, name), []).append(name)
    return blocks


class _Output(NamedTuple):
    block: str
    leaf: int


@dataclass
class _Round:
    """A stretch of the model's work in which no block runs twice, such as a denoising step."""

    masks: list[Tensor]
    calls: dict[str, tuple[list[Any], TreeSpec]] = field(default_factory=dict)
    readers: Counter[str] = field(default_factory=Counter)  # of each block's output
    outputs: dict[str, list[Any]] = field(default_factory=dict)

    def run(self, name: str, block: nn.Module) -> None:
        leaves, structure = self.calls.pop(name)
        leaves = [self._taken(leaf) if isinstance(leaf, _Output) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(leaves, structure)
        output = block(*args, **kwargs)
        if self.readers[name]:
            self.outputs[name] = tree_leaves(output)

    def _taken(self, output: _Output) -> Any:
        self.readers[output.block] -= 1
        take = self.outputs.__getitem__ if self.readers[output.block] else self.outputs.pop
        return take(output.block)[output.leaf]


class Recording:
    def __init__(self, model: nn.Module, layers: Collection[str]) -> None:
        self.blocks = blocks_of(model, layers)
        self._model = model
        self._devices: dict[str, torch.device] = {}  # of the blocks that ran, in that order
        self._samples: list[EvenSample[_Round]] = []  # for each batch
        self._masks: list[Tensor] = []
        self._round: _Round | None = None  # None while it is not in the sample
        self._called: set[str] = set()
        # By a tensor's id: the tensor, its version, and what stands for it in a call.
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Tensor | _Output]] = {}

    @property
    def order(self) -> list[str]:
        """The blocks as they first ran, and then those that never did."""
        return list(dict.fromkeys([*self._devices, *self.blocks]))

    def following(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and records the run that the caller gives each."""
        for batch in batches:
            self._masks = batch.token_masks(self._model)
            self._samples.append(EvenSample())
            self._start_round()
            yield batch

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in self.blocks:
                block = self._model.get_submodule(name)
                enter, leave = (functools.partial(own, name) for own in (self._enter, self._leave))
                # Before any other hook, which will run again on replay.
                hook = block.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
                hooks.enter_context(hook)
                hooks.enter_context(block.register_forward_hook(leave))
            yield
        self._known.clear()

    def replay(self, name: str, masks: list[Tensor]) -> None:
        """Runs a block, once, on all its calls. `masks` holds each call's padding meanwhile."""
        rounds = [one for sample in self._samples for one in sample]
        order = self.order
        for own in order[: order.index(name) + 1]:  # which catches up on those left out
            if due := [one for one in rounds if own in one.calls]:
                with _placed(self._model.get_submodule(own), self._devices[own]) as block:
                    for one in due:
                        masks[:] = one.masks
                        one.run(own, block)

    def _start_round(self) -> None:
        self._called.clear()
        self._known.clear()
        self._round = self._samples[-1].offer(lambda: _Round(self._masks))

    def _enter(self, name: str, block: nn.Module, *call: Any) -> None:
        if name in self._called:
            self._start_round()
        self._called.add(name)
        self._devices.setdefault(name, next(block.parameters()).device)
        if self._round is not None:
            leaves, structure = tree_flatten(call)
            leaves = [self._stand_in(name, leaf) for leaf in leaves]
            self._round.calls[name] = leaves, structure
            self._round.readers.update(leaf.block for leaf in leaves if isinstance(leaf, _Output))

    def _leave(self, name: str, block: nn.Module, args: object, output: Any) -> None:
        if self._round is not None and name in self._round.calls:
            for index, leaf in enumerate(tree_leaves(output)):
                if isinstance(leaf, Tensor):
                    self._note(leaf, _Output(name, index))

    def _stand_in(self, block: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            # A cache would have the block's tokens already. It was empty for them when they ran.
            return None if hasattr(leaf, "get_seq_length") else leaf
        reference, version, known = self._known.get(id(leaf), (lambda: None, 0, None))
        if reference() is leaf and version == leaf._version:
            order = list(self._devices)
            if not isinstance(known, _Output) or order.index(known.block) < order.index(block):
                return known
        return self._note(leaf, leaf.clone())

    def _note(self, tensor: Tensor, stand_in: Tensor | _Output) -> Tensor | _Output:
        if not tensor.is_inference():  # which has no version to show that it changed
            self._known[id(tensor)] = weakref.ref(tensor), tensor._version, stand_in
        return stand_in


@contextmanager
def _placed(block: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """A pipeline that offloads its models has moved the block since it ran."""
    home = next(block.parameters()).device
    try:
        yield block if home == device else block.to(device)
    finally:
        if home != device:
            block.to(home)
