"""The three sets of renderings in a search on a pipeline, no two with the same noise."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any, Self

from narrowbit._quality.comparison import prompts_in
from narrowbit._quality.visual.jobs import DEFAULT_PROMPTS, Jobs, plan_jobs
from narrowbit._quality.visual.quantization import calibration_calls
from narrowbit._quality.visual.rendering import RenderSettings, call_arguments, prompt_keyword
from narrowbit._tune.request import Request

# None of the gate's own.
_PROMPTS = (
    "a lighthouse on a cliff at dusk, waves breaking below",
    "a close-up photograph of a woman laughing in a flower market",
    'a watercolour poster of a mountain railway, titled "NORTH"',
    "a tabby cat asleep on a pile of books beside a window",
)
_SEARCHED = len(DEFAULT_PROMPTS)
_FIRST_SEARCH_SEED = 10_000


@dataclass(frozen=True)
class Prompts:
    calibration: list[dict[str, Any]]  # the pipeline's keywords; call i gets the seed i
    search: Jobs
    gate: Jobs

    @classmethod
    def chosen(cls, pipeline: Any, request: Request) -> Self:
        options = request.gate
        width, height = options.get("size", (None, None))
        shape = width, height, options.get("steps"), options.get("frames")
        settings = RenderSettings(*shape, dict(options.get("options", {})))
        prompts = options.get("prompts", [])
        if "prompt_file" in options:
            prompts = prompts + prompts_in(options["prompt_file"])
        gate = plan_jobs(pipeline, prompts or None, options.get("seeds"), settings)

        # A class or an embedding has no substitute, so those differ only in their noise.
        takes_text = prompt_keyword(pipeline, settings) == "prompt"
        own = list(_PROMPTS) if takes_text else gate.prompts
        calls = calibration_calls(request.calibration)
        calls = calls or list(itertools.islice(itertools.cycle(own), max(len(own), _SEARCHED)))
        given = (call if isinstance(call, str) else call.get("prompt") for call in calls)
        texts = [text if isinstance(text, str) else None for text in given]
        for seed, text in enumerate(texts):
            if seed in gate.seeds and text in (None, *gate.prompts):
                raise ValueError(f"seed {seed} is calibration's, which would flatter the result")
            if takes_text and request.calibration is not None and text in gate.prompts:
                raise ValueError(
                    f"the prompt {text!r} is both calibration's and the gate's, which would "
                    "flatter the result; leave it out of one"
                )

        searched = (
            list(dict.fromkeys(text for text in texts if text is not None))[:_SEARCHED] or own
        )
        free = (seed for seed in itertools.count(_FIRST_SEARCH_SEED) if seed not in gate.seeds)
        seeds = list(itertools.islice(free, math.ceil(_SEARCHED / len(searched))))
        search = dataclasses.replace(gate, prompts=searched, seeds=seeds)
        return cls([_keywords(pipeline, call, settings) for call in calls], search, gate)


def _keywords(
    pipeline: Any, call: str | dict[str, Any], settings: RenderSettings
) -> dict[str, Any]:
    if not isinstance(call, str):
        return call
    arguments = call_arguments(pipeline, call, 0, settings)
    return {key: arguments[key] for key in arguments if key not in ("generator", "output_type")}
