"""The tensors in which each family of schemes keeps a weight, and the operations on them."""

from narrowbit._nn.schemes import Scheme
from narrowbit._nn.storage.base import Storage
from narrowbit._nn.storage.decoding import DecodingStorage
from narrowbit._nn.storage.e2m1 import E2M1Storage
from narrowbit._nn.storage.eight_bit import EightBitStorage
from narrowbit._nn.storage.int4 import Int4Storage
from narrowbit._nn.storage.stepwise import StepwiseStorage
from narrowbit._nn.storage.table import TableStorage
from narrowbit.ops._arguments import BLOCK_SIZE

__all__ = ["Storage", "storage_for"]

_BY_PACKING: dict[str, type[Storage]] = {
    "nf4": TableStorage,
    "fp4": TableStorage,
    "int4": Int4Storage,
    "mxfp4": E2M1Storage,
    "nvfp4": E2M1Storage,
}


def storage_for(scheme: Scheme, out_features: int, in_features: int) -> Storage:
    kind = _BY_PACKING[scheme.packing] if scheme.packing else _eight_bit_kind(scheme)
    return kind(scheme, (out_features, in_features))


def _eight_bit_kind(scheme: Scheme) -> type[Storage]:
    if scheme.granularity == "group":
        has_kernel = scheme.symmetric and scheme.group_size == BLOCK_SIZE
        return EightBitStorage if has_kernel else DecodingStorage
    is_plain = scheme.symmetric and scheme.symmetric_inputs and scheme.activations != "tensor"
    return EightBitStorage if is_plain else StepwiseStorage
