"""A causal language model as the subject of a search."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._calibration import Progress, Study, sampling, text_windows
from narrowbit._calibration.inputs import Batch, as_batches
from narrowbit._calibration.memo import Memo, Tensors
from narrowbit._calibration.running import evaluating
from narrowbit._calibration.text import context_length
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.preprocessing import add_preprocessing
from narrowbit._checkpoint.saving import save_with
from narrowbit._plan import Plan
from narrowbit._quality.language import scoring
from narrowbit._quality.language.contenders import Contender, common_device
from narrowbit._quality.language.figures import perplexity_of
from narrowbit._quality.language.gate import judge
from narrowbit._quality.language.material import Material
from narrowbit._quality.language.quantization import twin_of
from narrowbit._quality.language.windows import SHORTEST, scored_logits, scored_tokens
from narrowbit._quality.results import Case
from narrowbit._quantize import quantize_with_report
from narrowbit._quantize.calibration_data import file_text
from narrowbit._tune.request import Request
from narrowbit._tune.sensitivity import Probe, random_signs

_SEARCH_SEED = 0x7E57_0000  # far from any that a person would give the gate
_MOST_SEARCH_WINDOWS = 32


class LanguageSubject:
    harm = "KL (nats)"
    harm_is_score = True
    smooths = True

    def __init__(self, given: Any, request: Request, progress: Progress) -> None:
        contender = Contender("model", given)
        if getattr(contender.config, "quantization_config", None):
            raise ValueError(f"{contender.name} is quantized already; start from the float model")
        self.name, self.skip, self._request = contender.name, request.skip, request
        self._material = Material([contender], **request.gate)
        tokens = request.tokens_per_call
        if context_length(contender, tokens) < tokens:
            raise ValueError(f"the model's context is too short to time {tokens} tokens")
        self._inputs: list[Any] = []  # for calibration; empty until the model has sampled them
        self._windows: list[Tensor] = []  # the search's: even ones probe, and odd ones measure
        self.calibration_source = "self"
        if isinstance(request.calibration, str) and request.calibration != "self":
            self._read_file(request.calibration, contender)
        progress("Loading", 0, 0)
        self.whole = self.model = contender.load(common_device(request.device, [contender]), None)
        if not isinstance(request.calibration, str | None):
            self._take_inputs(request.calibration)

    def identity(self) -> object:
        return self._inputs, self._windows, self._material.window

    def prepare(self, memo: Memo, progress: Progress) -> None:
        def sampled(seed: int, stage: str) -> Tensors:
            with evaluating(self.model):
                advance = lambda _, done, total: progress(stage, done, total)  # noqa: E731
                return {"ids": sampling.sample_text(self.model, advance, seed)}

        if not self._inputs:
            stages = {sampling.SEED: "Sampling text", _SEARCH_SEED: "Sampling text for the search"}
            first, second = (
                memo(stage, functools.partial(sampled, seed, stage))["ids"]
                for seed, stage in stages.items()
            )
            self._inputs, self._windows = list(first.split(1)), list(second)
        self._windows = [ids[: self._material.window] for ids in self._windows]

    def plan_inputs(self) -> Any:
        return self._inputs

    study_inputs = plan_inputs

    def probes(self) -> Sequence[Probe]:
        return [kl_probe(self.model, *pair) for pair in enumerate(self._windows[::2])]

    def run_workload(self) -> None:
        tokens = self._request.tokens_per_call
        ids = self._windows[0].repeat(tokens)[None, :tokens]
        Batch((ids,), {}).run(self.model, needs_output=False)

    def candidate(self, plan: Plan, study: Study) -> Any:
        twin = twin_of(self.model)
        quantize_with_report(twin, plan, study=study)
        return twin

    def measure(self, candidate: Any, progress: Progress) -> float:
        scores = []
        with scoring.running(candidate):
            for done, (window, expected) in enumerate(self._expected):
                progress("", done, len(self._expected))
                found = scored_logits(candidate, window)
                targets = scored_tokens(window).to(found.device)
                compared = ops.compare_logits(expected.to(found.device), found, targets)
                excess_loss = compared.candidate_loss - compared.reference_loss
                scores.append(compared.kl if self._request.metric == "kl_mean" else excess_loss)
        mean = float(torch.cat(scores).mean())
        return mean if self._request.metric == "kl_mean" else perplexity_of(mean)

    def gate(self, candidate: Any, progress: Progress) -> Case:
        limit, is_kl = self._request.limit, self._request.metric == "kl_mean"
        limits = {"max_kl": limit if is_kl else None, "max_ppl_ratio": None if is_kl else limit}
        return judge(self.model, candidate, self._material, progress, optimize=None, **limits)

    def add_calibration(self, folder: Path) -> None:
        """The plan names the user's own file, or none."""

    def save(
        self, candidate: Any, folder: Path, add_files: Callable[[Path], None], *, force: bool
    ) -> None:
        def add_all(staged: Path) -> None:
            origin, tokenizer = str(self.model.name_or_path), self._material.tokenizer
            if origin and Source(origin).is_folder_or_id():
                add_preprocessing(Source(origin), tokenizer, staged)
            elif tokenizer is not None:
                tokenizer.save_pretrained(staged)
            add_files(staged)

        save_with(candidate, folder, add_all, force=force)

    def _read_file(self, file: str, contender: Contender) -> None:
        text, tokenizer = file_text(file), self._material.tokenizer
        if tokenizer is None:
            raise ValueError(f"{self.name} has no tokenizer, which a calibration file needs")
        self._material.check_unscored(file, text)
        self._inputs = text_windows(tokenizer, text, model=contender)
        between = text_windows(tokenizer, text, model=contender, between=True)
        self._use_for_search(ids[0] for ids in between)
        self.calibration_source = file

    def _take_inputs(self, calibration: Any) -> None:
        """They also serve the search, which leaves more for the gate to tighten."""
        if not isinstance(calibration, Tensor | Mapping):  # which `as_batches` refuses
            calibration = list(calibration)
            texts = [item for item in calibration if isinstance(item, str)]
            self._material.check_unscored("calibration", "".join(texts))
        batches = list(as_batches(calibration, self.model, self._material.tokenizer))
        self._inputs = [batch.kwargs or batch.args for batch in batches]
        self._use_for_search(row for batch in batches for row in _token_rows(batch))
        self.calibration_source = "inputs"

    def _use_for_search(self, rows: Iterator[Tensor]) -> None:
        # Copies, as no gradient passes a tensor that was made in inference mode.
        usable = [row.clone() for row in rows if len(row) >= SHORTEST]
        if not usable:
            raise ValueError(f"calibration needs a sequence of {SHORTEST} tokens or more")
        self._windows = usable[:: math.ceil(len(usable) / _MOST_SEARCH_WINDOWS)]

    @functools.cached_property
    def _expected(self) -> list[tuple[Tensor, Tensor]]:
        windows = self._windows[1::2] or self._windows
        with scoring.running(self.model):
            return [(ids, scored_logits(self.model, ids).cpu().clone()) for ids in windows]


def kl_probe(model: nn.Module, seed: int, window: Tensor) -> Probe:
    """Its gradient at the logits has the covariance diag(p) - p p^T, KL's second derivative."""

    def run() -> Tensor:
        logits = scored_logits(model, window).float()
        probabilities = logits.detach().softmax(-1)
        noise = probabilities.sqrt() * random_signs(logits, seed)
        direction = noise - probabilities * noise.sum(-1, keepdim=True)
        return (logits * direction).sum() / math.sqrt(2 * len(logits))

    return Probe(run, stretches=16)


def _token_rows(batch: Batch) -> Iterator[Tensor]:
    ids = batch.args[0] if batch.args else batch.kwargs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
        raise ValueError("each calibration input needs token ids of shape [sequences, tokens]")
    mask = batch.kwargs.get("attention_mask")
    for index, row in enumerate(ids.cpu()):
        yield row if mask is None else row[mask[index].cpu() != 0]
