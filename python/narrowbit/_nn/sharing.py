"""Finds modules whose parameters cannot change without changing another module."""

from collections import defaultdict

from torch import Tensor, nn


def tied_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that have a parameter in common with a different module."""
    owners: dict[object, set[nn.Module]] = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[_identity(parameter)].add(module)
    return {module for sharing in owners.values() if len(sharing) > 1 for module in sharing}


def _identity(parameter: Tensor) -> object:
    # Two Parameter objects can wrap the same memory.
    address = parameter.data_ptr() if type(parameter) is nn.Parameter else 0
    return (parameter.device, address) if address else id(parameter)
