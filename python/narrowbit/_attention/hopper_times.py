"""Estimates of an attention call's time on Hopper, in nanoseconds, fitted to an H100.

Ours errs high and PyTorch's low, so a close call goes to PyTorch. Only integers are used, which
torch.compile can trace for dynamic lengths.
"""

from typing import NamedTuple

from narrowbit.ops._arguments import ceil_div

_TILE_KEYS = 128


class Call(NamedTuple):
    heads: int  # of the query, through the whole batch
    queries: int
    keys: int
    head_size: int
    key_and_value_elements: int
    is_causal: bool


def ours(call: Call, multiprocessors: int) -> int:
    if call.head_size <= 64:
        block_queries, per_tile, per_block = 192, 1000, 4500
    elif call.head_size <= 128:
        block_queries, per_tile, per_block = 192, 1360, 7000
    else:
        block_queries, per_tile, per_block = 128, 1850, 11000
    blocks = call.heads * ceil_div(call.queries, block_queries)
    quantizing = 6000 + call.key_and_value_elements * 3 // 2000
    waves = ceil_div(blocks, multiprocessors)
    if not call.is_causal:
        return quantizing + waves * (ceil_div(call.keys, _TILE_KEYS) * per_tile + per_block)
    longest = (min(call.keys, call.queries) // _TILE_KEYS + 2) * per_tile + per_block
    average = (_keys_seen(call) // _TILE_KEYS + 2) * per_tile + per_block
    return quantizing + max(longest, waves * average)


def pytorchs(call: Call, itemsize: int, multiprocessors: int) -> int:
    """cuDNN's for 16-bit floats; fp32 has no such kernel."""
    size = call.head_size
    per_million = 510 if size <= 64 else 710 if size <= 128 else 1050 if size <= 192 else 1400
    slowdown = 8 if itemsize == 4 else 1
    scores = call.heads * call.queries * (_keys_seen(call) + (256 if call.is_causal else 128))
    return 5000 + scores * (per_million * slowdown * 132 // multiprocessors) // 1_000_000


def _keys_seen(call: Call) -> int:
    """By the average query."""
    if not call.is_causal:
        return call.keys
    keys = min(call.keys, call.queries)
    return keys - keys * keys // (2 * call.queries)
