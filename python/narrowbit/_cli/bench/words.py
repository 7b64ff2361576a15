"""Reads the words of the lists that `narrowbit bench` takes."""

from typing import cast

import torch

from narrowbit._attention.drop_in import MAX_HEAD_SIZE
from narrowbit._bench.attention import Case
from narrowbit._bench.moe import Sizes
from narrowbit._quality.options import DTYPE


def read_dtype(word: str) -> torch.dtype:
    if (dtype := DTYPE.read(word)) is None:
        raise ValueError(f"-d has {word!r}, but needs to be {DTYPE.wording}")
    return cast(torch.dtype, dtype)


def read_count(flag: str, word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise ValueError(f"{flag} has {word!r}, but needs to be a whole number, 1 or more")
    return int(word)


def read_weight_shape(word: str) -> tuple[int, int]:
    outputs, cross, inputs = word.partition("x")
    if not cross:
        raise ValueError(f"--shape has {word!r}, but needs to be NxK, such as 4096x4096")
    return read_count("--shape", outputs), read_count("--shape", inputs)


def read_attention_case(word: str) -> Case:
    sizes = word.removesuffix(":causal").split("x")
    if len(sizes) != 4:
        raise ValueError(
            f"--shape has {word!r}, but `bench attention` needs batch, heads, tokens and "
            "head size, such as 1x24x4608x128 or 1x24x4608x128:causal"
        )
    shape = tuple(read_count("--shape", size) for size in sizes)
    if shape[3] > MAX_HEAD_SIZE:
        raise ValueError(f"--shape has a head size of {shape[3]}, but the most is {MAX_HEAD_SIZE}")
    return Case(shape, word.endswith(":causal"))


def read_expert_sizes(word: str) -> Sizes:
    sizes = [read_count("--shape", size) for size in word.split("x")]
    if len(sizes) != 4 or sizes[3] > sizes[2]:
        raise ValueError(
            f"--shape has {word!r}, but `bench moe` needs the hidden size, an expert's width, "
            "the experts, and how many of them a token takes, such as 2048x768x128x8"
        )
    return Sizes(*sizes)
