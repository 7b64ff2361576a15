"""Finds the layers whose `weight` is used by another module, which would then see raw codes.

The bytecode of each module's methods is read, so the model does not run and branches that one
input would miss are covered.
"""

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from torch import nn

from narrowbit._nn import Scheme

# What codes have in common with the float weight. Packed ones have sizes of their own.
_KEPT_BY_PACKED = frozenset({"device", "is_cuda", "is_meta", "ndim", "dim"})
_KEPT_BY_UNPACKED = _KEPT_BY_PACKED | {"numel", "shape", "size"}
# Methods that build or resize a float model, and that inference never calls.
_SET_UP = re.compile(
    r"(^|_)(init|initialize|reset|tie|resize|resized|prune|load|save|fuse_projections)(_|$)"
)
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")

Path = tuple[str, ...]


def weight_reader(model: nn.Module, name: str, scheme: Scheme) -> str | None:
    """The class of a module above layer `name` that uses the layer's weight, if there is one."""
    harmless = _KEPT_BY_PACKED if scheme.packing else _KEPT_BY_UNPACKED
    parts = name.split(".")
    parent = model
    for depth, part in enumerate(parts):
        path = tuple(step for step in parts[depth:] if not step.isdigit())
        # diffusers' attention modules hand themselves to a processor.
        for user in map(type, (parent, getattr(parent, "processor", parent))):
            suffixes, children = _weight_uses(user, harmless)
            if path and (path[0] in children or any(path[-len(end) :] == end for end in suffixes)):
                return user.__name__
        parent = parent.get_submodule(part)
    return None


def dtype_donors(module: nn.Module) -> Iterator[nn.Module]:
    """Each `m` of a `next(m.parameters()).dtype` in `module`: itself, or a module below it."""
    for path in _dtype_paths(type(module)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            yield module.get_submodule(".".join(path))


@functools.lru_cache(maxsize=512)
def _dtype_paths(cls: type) -> set[Path]:
    return {
        names[:-1]
        for method in _methods(cls)
        if {"dtype", "type_as"}.intersection(method.__code__.co_names)
        for on_self, names in _chains(method.__code__)
        if on_self and names[-1] == "parameters"
    }


@functools.lru_cache(maxsize=512)
def _weight_uses(cls: type, harmless: frozenset[str]) -> tuple[set[Path], set[str]]:
    """The paths `a.b` of each `a.b.weight`, and the children that an alias may stand for."""
    suffixes: set[Path] = set()
    children: set[str] = set()
    for method in _methods(cls):
        functions = [method, *_helpers(method)]
        chains = [chain for function in functions for chain in _chains(function.__code__)]
        for on_self, names in chains:
            if "weight" not in names:
                continue
            position = names.index("weight")
            if harmless.intersection(names[position + 1 : position + 2]):
                continue
            if position > 0:
                suffixes.add(names[:position])
            elif not on_self:
                # As in `for layer in self.layers: layer.weight`: any child named here may be meant.
                children.update(other[0] for from_self, other in chains if from_self)
    return suffixes, children


def _methods(cls: type) -> Iterator[FunctionType]:
    for base in cls.__mro__:
        # The frameworks' base classes touch weights only to load, tie and resize them.
        if base is nn.Module or base.__module__.endswith((".modeling_utils", ".generation.utils")):
            continue
        members = (value for name, value in vars(base).items() if not _SET_UP.search(name))
        yield from _functions(members)


def _helpers(method: FunctionType) -> Iterator[FunctionType]:
    """The free functions that `method` calls, to which it may hand a layer."""
    return _functions(method.__globals__.get(name) for name in method.__code__.co_names)


def _functions(values: Iterable[object]) -> Iterator[FunctionType]:
    for value in values:
        function = value.fget if isinstance(value, property) else value
        if isinstance(function, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
            if isinstance(function, FunctionType):
                yield function


def _chains(code: CodeType) -> Iterator[tuple[bool, Path]]:
    """Each run of attribute reads, and whether it starts at `self`."""
    on_self = False
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _LOADS_ATTRIBUTE:
            names.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if names:
                yield on_self, tuple(names)
            # Since Python 3.13 one instruction may load two variables.
            loaded = instruction.argval
            on_self = (loaded[-1:] if isinstance(loaded, tuple) else (loaded,)) == ("self",)
            names = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)
