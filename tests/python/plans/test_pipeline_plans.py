import json
import re

import pytest
import torch

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import narrowbit
from checkpoint.support import contents, saved
from narrowbit import Plan
from narrowbit._plan.plan import plan_for
from narrowbit._quantize import plan_candidates
from plans.support import families, plan_of
from tiny_pipelines import PROMPT, call_options, latents_of, tiny_pipeline

pytestmark = pytest.mark.filterwarnings("error:.*plan")


def test_only_a_rule_about_them_takes_sensitive_layers_and_other_components():
    pipeline = tiny_pipeline("flux")
    rules = {"vae": "float", "transformer.transformer_blocks.0": "int8", "*": "fp8"}
    rules |= {"norm1.linear": "int4", "text_encoder_2.*.SelfAttention": "int8-weight"}
    narrowbit.quantize(pipeline, plan_of(rules))
    uniform = families(narrowbit.quantize(tiny_pipeline("flux"), "fp8").transformer)
    expected = {name: "fp8" if name.startswith("single") else "int8" for name in uniform}
    expected["transformer_blocks.0.norm1.linear"] = "int4"
    assert families(pipeline.transformer) == expected
    assert set(families(pipeline.text_encoder_2).values()) == {"int8-weight"}
    assert not families(pipeline.text_encoder)


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (plan_of({"SelfAttention": "int8"}), "matches no layer"),
        (plan_of({"text_enc*": "int8"}), "matches no layer"),
        (plan_of({"*": "int8"}, skip=["transformer"]), "has no denoiser"),
        (plan_of({"proj_out": "int8"}, skip=["single_*"]), "transformer.proj_out (sensitive)"),
    ],
)
def test_refusals(plan, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        narrowbit.quantize(tiny_pipeline("flux"), plan)


@pytest.mark.parametrize("last", ["float", "int8", "fp8"])
def test_plan_for_tells_the_last_proj_out_from_those_of_the_blocks(last):
    model = tiny_pipeline("flux").transformer
    candidates = plan_candidates(model, None)
    schemes = {
        name: "float" if name in candidates.sensitive else "int8" for name in candidates.layers
    }
    assert schemes["proj_out"] == "float"
    schemes["proj_out"] = last
    narrowbit.quantize(model, plan_for(schemes, {}, sensitive=candidates.sensitive))
    assert families(model) == {name: own for name, own in schemes.items() if own != "float"}


def test_a_pipeline_is_saved_with_its_plan_and_replayed(tmp_path):
    calls = tmp_path / "calls.jsonl"
    calls.write_text(json.dumps({"prompt": PROMPT, **call_options("flux")}))
    rules = {"vae": "float", "attn": "int8", "*": "int4"}
    plan = plan_of(rules, {"single_transformer_blocks.1": "int8"}, skip=["text_encoder", "ff"])
    pipeline = narrowbit.quantize(tiny_pipeline("flux"), plan, calibration=calls)
    first = saved(pipeline, tmp_path / "first")
    stored = Plan.load(first).to_dict()
    assert (stored.pop("calibration")["source"], stored) == (str(calls), plan)
    assert torch.equal(latents_of(narrowbit.load(first), "flux"), latents_of(pipeline, "flux"))
    again = saved(narrowbit.quantize(tiny_pipeline("flux"), first), tmp_path / "again")
    assert contents(again) == contents(first)


def test_the_calls_beside_a_plan_go_with_it(tmp_path):
    calls = [{"version": 1}, {"prompt": PROMPT, **call_options("flux")}]
    text = "".join(f"{json.dumps(call)}\n" for call in calls)
    (tmp_path / "narrowbit-calibration.jsonl").write_text(text)
    plan = plan_of({"*": "int8"}, calibration={"source": "narrowbit-calibration.jsonl"})
    Plan.from_dict(plan).save(tmp_path)
    first = saved(narrowbit.quantize(tiny_pipeline("flux"), tmp_path), tmp_path / "first")
    again = saved(narrowbit.load(first), tmp_path / "again")
    assert Plan.load(again) == Plan.load(first)
    for folder in (first, again):
        assert (folder / "narrowbit-calibration.jsonl").read_text() == text
