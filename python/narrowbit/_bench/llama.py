"""Llama-3.1-8B with random weights: transformers in float, and each scheme after `optimize`."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from narrowbit._api import optimize
from narrowbit._bench.memory import LLAMA_8B
from narrowbit._bench.table import Cell, Table
from narrowbit._bench.timing import time_eagerly
from narrowbit._nn.schemes import Scheme
from narrowbit._quantize import quantize_with_report
from narrowbit.ops._arguments import dtype_name

Compiled = Literal["yes", "no", "only"]
_BATCHES = (1, 16)
_FEW_TOKENS = 8
_DECODE_SECONDS = 0.8
_SETTLING_SECONDS = 1.5  # for a GPU to reach its power limit


@dataclass(frozen=True)
class Size:
    name: str
    config: dict[str, Any]
    prefill: int  # tokens, as are the next two
    prompt: int
    decoded: int


LLAMA_3_1_8B = Size("Llama-3.1-8B", LLAMA_8B, 4096, 128, 64)
SMALL = Size(
    "A small Llama",
    LLAMA_8B
    | {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
    256,
    16,
    32,
)


def tables(
    device: torch.device,
    dtypes: Sequence[torch.dtype],
    size: Size,
    schemes: Sequence[Scheme],
    compiled: Compiled,
) -> Iterator[Table]:
    for dtype in dtypes:
        with torch.no_grad():
            rows = list(_baselines(Workload(size, dtype, device), compiled))
            rates = [_rate(batch) for batch in _BATCHES]
            fastest = {rate: max(float(row.get(rate, 0)) for row in rows) for rate in rates}
            if compiled != "only":
                rows += [_optimized(Workload(size, dtype, device), scheme) for scheme in schemes]
        title = (
            f"{size.name}, with random weights: prefill of {size.prefill} tokens against "
            f"{rows[0]['model']}, and decoding after {size.prompt} against the fastest float row"
        )
        yield Table(title, [_with_ratios(row, rows[0], fastest) for row in rows])


class Workload:
    """A float model that was filled where it runs, with the same weights each time."""

    def __init__(self, size: Size, dtype: torch.dtype, device: torch.device) -> None:
        self.size, self.device = size, device
        config = transformers.AutoConfig.for_model(
            "llama", **size.config, max_position_embeddings=2 * size.prefill
        )
        with torch.device("meta"):
            self.model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        self.model.to_empty(device=device).requires_grad_(False).eval()
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(config).to(device)
        generator = torch.Generator(device).manual_seed(0)
        for tensor in self.model.parameters():
            tensor.normal_(std=0.02, generator=generator) if tensor.dim() == 2 else tensor.fill_(1)
        shape = max(_BATCHES), size.prefill
        self._ids = torch.randint(config.vocab_size, shape, generator=generator, device=device)

    def prefill(self, **options: Any) -> Tensor:
        logits: Tensor = self.model(self._ids[:1], logits_to_keep=1, **options).logits
        return logits

    def generate(self, batch: int, tokens: int, **options: Any) -> None:
        ids = self._ids[:batch, : self.size.prompt]
        self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=self.model.config.vocab_size,  # looked for at each step, and never written
            pad_token_id=0,
            **options,
        )

    def seconds(self, work: Callable[..., object], *arguments: Any, **options: Any) -> float:
        start = self._now()
        work(*arguments, **options)
        return self._now() - start

    def prefill_row(self) -> dict[str, Cell]:
        settled = time.perf_counter() + _SETTLING_SECONDS
        while self.device.type == "cuda" and self._now() < settled:
            self.prefill()
        return {"prefill ms": time_eagerly(lambda _: self.prefill(), 1, self.device) / 1e3}

    def tokens_per_second(self, batch: int, **options: Any) -> float:
        """From the time of a long generation less that of a short one, after one to warm up."""
        counts = _FEW_TOKENS + self.size.decoded, _FEW_TOKENS
        self.generate(batch, counts[0], **options)
        times: list[list[float]] = []
        while not times or sum(map(sum, times)) < _DECODE_SECONDS:
            times.append([self.seconds(self.generate, batch, n, **options) for n in counts])
        return batch * self.size.decoded / statistics.median(long - short for long, short in times)

    def peak_bytes(self, first: Callable[[], object] = lambda: None) -> int | None:
        """All that a GPU holds during `first`, and then during a prefill without a cache."""
        if self.device.type == "cuda":
            gc.collect()  # earlier models
            torch.cuda.reset_peak_memory_stats(self.device)
        first()
        self.prefill(use_cache=False)
        return torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else None

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def _baselines(work: Workload, compiled: Compiled) -> Iterator[dict[str, Cell]]:
    name = dtype_name(work.model.dtype)
    eager = {"model": f"{name}, eager", **work.prefill_row(), **_memory(work, work.peak_bytes())}
    if compiled != "only":
        eager |= {_rate(batch): work.tokens_per_second(batch) for batch in _BATCHES}
    yield eager
    if compiled == "no":
        return
    # transformers compiles the step for a static cache, but only on a GPU.
    is_compiled = work.device.type == "cuda"
    row: dict[str, Cell] = {"model": f"{name}, static cache{', compiled' * is_compiled}"}
    longest = work.size.prompt + _FEW_TOKENS + work.size.decoded
    options = {"cache_implementation": "static", "max_cache_len": longest}
    for batch in _BATCHES:
        if is_compiled:
            torch.compiler.reset()  # or the second batch size would get dynamic shapes
        times = [work.seconds(work.generate, batch, _FEW_TOKENS, **options) for _ in range(2)]
        row.setdefault("first call, extra s", times[0] - times[1])
        row[_rate(batch)] = work.tokens_per_second(batch, **options)
    if is_compiled:
        torch.compiler.reset()  # its graphs hold GPU memory
    yield row


def _optimized(work: Workload, scheme: Scheme) -> dict[str, Cell]:
    quantize_with_report(work.model, scheme)
    plain_peak = work.peak_bytes()
    times: list[float] = []

    def start() -> None:
        optimizing = work.seconds(optimize, work.model)
        times.append(optimizing + work.seconds(work.generate, 1, _FEW_TOKENS))

    peak = work.peak_bytes(start)
    row: dict[str, Cell] = {"model": f"{scheme.name}, optimized", **_memory(work, peak)}
    row["first call, extra s"] = times[0] - work.seconds(work.generate, 1, _FEW_TOKENS)
    if peak and plain_peak:
        row["peak over unoptimized"] = peak / plain_peak
    rates = {_rate(batch): work.tokens_per_second(batch) for batch in _BATCHES}
    return row | rates | work.prefill_row()


def _rate(batch: int) -> str:
    return f"tokens/s at batch {batch}"


def _memory(work: Workload, peak: int | None) -> dict[str, Cell]:
    weights: dict[str, Cell] = {"weights GB": work.model.get_memory_footprint() / 1e9}
    return weights | {"peak GB": peak / 1e9} if peak else weights


def _with_ratios(
    row: dict[str, Any], prefill: dict[str, Any], decoding: dict[str, Any]
) -> dict[str, Cell]:
    cells = {"model": row["model"], "prefill ms": row.get("prefill ms", "-")}
    cells["prefill, x faster"] = _ratio(prefill["prefill ms"], row.get("prefill ms"))
    for batch in _BATCHES:
        rate = _rate(batch)
        cells[rate] = row.get(rate, "-")
        cells[f"batch {batch}, x faster"] = _ratio(row.get(rate), decoding[rate])
    names = ["first call, extra s", "weights GB"]
    names += ["peak GB", "peak over unoptimized"] if "peak GB" in prefill else []
    return cells | {name: row.get(name, "-") for name in names}


def _ratio(above: float | None, below: float | None) -> Cell:
    return above / below if above and below else "-"
