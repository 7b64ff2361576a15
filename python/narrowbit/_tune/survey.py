"""All that is measured before plans are tried: calibration, harms and kernel times."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

import torch
from torch import nn

from narrowbit._attention.models import attention_blocks, check_blocks
from narrowbit._attention.profitable import gpu_path
from narrowbit._calibration import Progress, Study, study_model
from narrowbit._calibration.inputs import input_device
from narrowbit._calibration.memo import Memo
from narrowbit._nn import SCHEMES, Scheme
from narrowbit._plan import CalibrationRecord, Plan
from narrowbit._plan.plan import plan_for
from narrowbit._quantize import plan_candidates, usable_schemes
from narrowbit._quantize.assignment import check_not_empty
from narrowbit._tune.frontier import Picks
from narrowbit._tune.parts import Part, attention_part, layer_part, sharing_groups
from narrowbit._tune.request import Request
from narrowbit._tune.sensitivity import Probe, probe_harms
from narrowbit._tune.subject import Subject, models_in
from narrowbit._tune.timing import module_seconds
from narrowbit._tune.variants import Variants
from narrowbit._tune.work_folder import remembered_json

_ByScheme = dict[tuple[str, str], float]  # a module's name and a scheme's


@dataclass(frozen=True)
class Survey:
    study: Study
    parts: list[Part]
    fixed_bytes: int  # of all that no plan changes
    tensors: int  # in a checkpoint, at most
    sensitive: set[str]
    blocks: list[str]
    skip: list[str]
    calibration: CalibrationRecord

    def plan(self, picks: Picks) -> Plan:
        chosen = {"layers": {}, "attention": dict.fromkeys(self.blocks, "float")}
        for part, choice in zip(self.parts, picks, strict=True):
            chosen[part.kind] |= dict.fromkeys(part.modules, choice.scheme)
        return plan_for(
            chosen["layers"],
            chosen["attention"],
            sensitive=self.sensitive,
            skip=self.skip,
            calibration=self.calibration,
        )

    def size(self, picks: Picks) -> int:
        return self.fixed_bytes + sum(choice.size for choice in picks)


def survey(subject: Subject, request: Request, memo: Memo, progress: Progress) -> Survey:
    model = subject.model
    candidates = plan_candidates(model, subject.skip)
    check_not_empty(subject.name, candidates)
    schemes = _schemes(request, input_device(model))
    usable = usable_schemes(model, schemes)
    names = [name for name in usable if name in candidates.aliases]
    wanted = {name: usable[name] for name in names}
    subject.prepare(memo, progress)
    study = study_model(
        model,
        candidates.layers,
        {name: wanted[name] for name in candidates.layers},
        subject.study_inputs(),
        None,
        progress,
        smooths=subject.smooths,
        memo=memo,
    )
    variants, blocks = Variants(model, study, wanted), list(attention_blocks(model))
    step = " ".join(scheme.name for scheme in schemes)
    harms, running = _mean_harms(variants, blocks, subject.probes(), step, memo, progress)
    seconds: _ByScheme = {}
    if request.goal == "speed":
        # Where the kernel does not run at the gate's size, the gate could not vouch for it.
        timed = [name for name in blocks if name in running and _can_switch_alone(model, name)]

        def time_modules() -> object:
            return [*module_seconds(variants, timed, subject.run_workload, progress).items()]

        found = remembered_json(memo, f"times {step} {request.tokens_per_call}", time_modules)
        seconds = {(name, scheme): value for (name, scheme), value in found}

    parts = [
        layer_part({name: model.get_submodule(name) for name in group}, schemes, harms, seconds)
        for group in sharing_groups(names, study.observation.folds)
    ]
    parts += [
        attention_part(one, harms[one, "int8"], seconds) for one in blocks if (one, "int8") in harms
    ]
    place = {name: index for index, (name, _) in enumerate(model.named_modules())}
    parts.sort(key=lambda part: place[part.modules[0]])
    tensors = {own for one in models_in(subject) for own in (*one.parameters(), *one.buffers())}
    return Survey(
        study,
        parts,
        sum(tensor.nbytes for tensor in tensors) - sum(part.in_float.size for part in parts),
        len(tensors) + 3 * len(names),
        candidates.sensitive,
        blocks,
        request.skip,
        CalibrationRecord(subject.calibration_source, study.fingerprint),
    )


def _schemes(request: Request, device: torch.device) -> list[Scheme]:
    """Quantized activations save no memory, so they are tried only for speed."""
    names = ["int4", "int8-weight"]
    if request.goal == "speed":
        has_fp8 = device.type == "cuda" and gpu_path(device.index) == "sm90"
        names += ["int8", "fp8"] if has_fp8 else ["int8"]
    schemes = (SCHEMES[name] for name in dict.fromkeys(request.schemes or names))
    return sorted(schemes, key=lambda scheme: scheme.packing is None)


def _mean_harms(
    variants: Variants,
    blocks: list[str],
    probes: Sequence[Probe],
    step: str,
    memo: Memo,
    progress: Progress,
) -> tuple[_ByScheme, set[str]]:
    """Without those that are not finite. Also the blocks in which 8-bit attention would run."""

    def probed(probe: Probe) -> object:
        found = probe_harms(variants, blocks, probe)
        return [*found.values.items()], sorted(found.running)

    harms: _ByScheme = defaultdict(float)
    running: set[str] = set()
    for index, probe in enumerate(probes):
        progress("Measuring sensitivity", index, len(probes))
        work = functools.partial(probed, probe)
        values, own_running = remembered_json(memo, f"probe {index} {step}", work)
        running.update(own_running)
        for (name, scheme), value in values:
            harms[name, scheme] += value / len(probes)
    return {key: value for key, value in harms.items() if isfinite(value)}, running


def _can_switch_alone(model: nn.Module, block: str) -> bool:
    try:
        check_blocks("tune", model, [block])
    except ValueError:
        return False
    return True
