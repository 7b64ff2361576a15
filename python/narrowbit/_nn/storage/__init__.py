"""The tensors in which each family of schemes keeps a weight, and the operations on them."""

from narrowbit._nn.schemes import Scheme
from narrowbit._nn.storage.base import Storage
from narrowbit._nn.storage.eight_bit import EightBitStorage
from narrowbit._nn.storage.int4 import Int4Storage
from narrowbit._nn.storage.table import TableStorage

__all__ = ["Storage", "storage_for"]

_BY_PACKING: dict[str | None, type[Storage]] = {
    None: EightBitStorage,
    "nf4": TableStorage,
    "fp4": TableStorage,
    "int4": Int4Storage,
}


def storage_for(scheme: Scheme, out_features: int, in_features: int) -> Storage:
    return _BY_PACKING[scheme.packing](scheme, (out_features, in_features))
