"""Generates from a quantized checkpoint, and prints its size and speed beside the float model's.

A CPU without 16-bit arithmetic runs bf16 slowly, most of all on a prompt. So on a CPU the float
model runs in fp32 too, and the summary compares with whichever is faster.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import torch

import narrowbit
from narrowbit._checkpoint import models
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.layout import quantized_layers
from narrowbit._cli.terminal import note
from narrowbit._device import choose_device
from narrowbit._optimize import is_optimized
from narrowbit._quality.optimizing import optimize_by_default
from narrowbit._sizes import format_bytes

PROMPT = "Explain in two sentences why the sky is blue."
NEW_TOKENS = 48
ROUNDS = 3


@dataclass
class Contender:
    label: str
    model: Any
    first_token_seconds: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def measure(self, inputs: Any) -> None:
        """Every contender writes the same number of tokens, even past the end of its answer."""
        clock = Clock()
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        self.model.generate(**inputs, **lengths, do_sample=False, streamer=clock)
        start, first, *_, last = clock.times
        self.first_token_seconds.append(first - start)
        self.rates.append((NEW_TOKENS - 1) / (last - first))


class Clock:
    """A streamer that notes when it gets the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def dtype_name(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


def load_contenders(float_name: str, quantized_name: str, device: torch.device) -> list[Contender]:
    """The quantized model, optimized as `narrowbit generate` runs it, then the float ones."""
    quantized = narrowbit.load(quantized_name, device_map={"": device})
    optimize_by_default(quantized)
    scheme = statistics.mode(layer.scheme.name for layer in quantized_layers(quantized).values())
    state = "optimized" if is_optimized(quantized) else "unfused"
    floats = [narrowbit.load(float_name, device_map={"": device})]
    if device.type == "cpu" and floats[0].dtype != torch.float32:
        floats.append(narrowbit.load(float_name, dtype=torch.float32))
    return [
        Contender(f"{scheme} and {dtype_name(quantized)}, {state}", quantized),
        *(Contender(f"float, run in {dtype_name(model)}", model) for model in floats),
    ]


def print_answer(contender: Contender, tokenizer: Any, inputs: Any) -> None:
    ids = contender.model.generate(**inputs, max_new_tokens=2 * NEW_TOKENS, do_sample=False)
    text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"\n[{contender.label}]\n{text.strip()}", flush=True)


def print_table(contenders: list[Contender], prompt_tokens: int, device: torch.device) -> None:
    where = f"{torch.get_num_threads()} CPU thread(s)" if device.type == "cpu" else str(device)
    print(f"\nMedian of {ROUNDS} runs on {where}: {prompt_tokens} tokens in, {NEW_TOKENS} out")
    print(f"{'model':<32}{'weights':>10}{'first token':>14}{'tokens/s':>11}")
    for one in contenders:
        size = format_bytes(one.model.get_memory_footprint())
        wait = f"{statistics.median(one.first_token_seconds) * 1e3:.0f} ms"
        print(f"{one.label:<32}{size:>10}{wait:>14}{one.rate:>11.1f}")
    ours, *floats = contenders
    smallest = min(one.model.get_memory_footprint() for one in floats)
    print(
        f"\n{smallest / ours.model.get_memory_footprint():.2f}x smaller than the smallest float "
        f"model, at {ours.rate / max(one.rate for one in floats):.2f}x the tokens/s of the fastest."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("float_model")
    parser.add_argument("quantized_model")
    arguments = parser.parse_args()
    device = choose_device(None)
    with models.quiet_transformers(), torch.inference_mode():
        tokenizer: Any = models.load_tokenizer(Source(arguments.quantized_model))
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": PROMPT}]
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(PROMPT, return_tensors="pt")
        inputs = inputs.to(device)
        contenders = load_contenders(arguments.float_model, arguments.quantized_model, device)
        print(f"\n> {PROMPT}")
        for contender in contenders:  # this also warms each one up
            print_answer(contender, tokenizer, inputs)
        note("\nTiming...")
        for _ in range(ROUNDS):  # in turns, so that other load on the machine falls on all alike
            for contender in contenders:
                contender.measure(inputs)
    print_table(contenders, inputs["input_ids"].shape[1], device)


if __name__ == "__main__":
    main()
