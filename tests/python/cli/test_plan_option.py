import json
import warnings
from pathlib import Path

import pytest

import narrowbit
from checkpoint.support import assert_same_tensors, contents, saved
from narrowbit import Plan
from narrowbit._checkpoint import models as model_loading
from plans.support import families, plan_of

MIXED = {"0.mlp.down_proj": "float", "self_attn": "int8", "*": "int4"}
TEXT = "Über den Wolken muß die Freiheit wohl grenzenlos sein.\n" * 4


@pytest.fixture
def quantize(run, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(TEXT, encoding="utf-8")

    def quantize(plan, options="", model=models / "chat"):
        Path("plan.json").write_text(json.dumps(plan))
        plan = plan if isinstance(plan, str) else "plan.json"
        words = f"--device cpu --json --plan {plan} {options}".split()
        return run("quantize", model, "-o", "out", *words)

    return quantize


def test_a_checkpoint_is_replayed_byte_for_byte(quantize, models, tmp_path):
    assert quantize(plan_of(MIXED), "--calibration book.txt").status == 0
    first = Path("out").rename("first")
    assert Plan.load(first).calibration.source == "book.txt"
    outcome = quantize("first")
    assert json.loads(outcome.out)["plan"] == Plan.load(first).to_dict()
    assert contents(tmp_path / "out") == contents(first)

    in_python = narrowbit.quantize(narrowbit.load(models / "chat"), first)
    assert_same_tensors(saved(in_python, tmp_path / "python"), first)

    Path("book.txt").rename("first/book.txt").write_text(TEXT[::-1], encoding="utf-8")
    with pytest.warns(UserWarning, match="not the model that was gated"):
        narrowbit.quantize(narrowbit.load(models / "chat"), first)


def test_only_narrowbits_own_warnings_become_plain_lines(quantize, monkeypatch):
    load_tokenizer = model_loading.load_tokenizer

    def warning(source):
        warnings.warn("of another library", stacklevel=1)
        return load_tokenizer(source)

    monkeypatch.setattr(model_loading, "load_tokenizer", warning)
    with pytest.warns(UserWarning, match="of another library") as shown:
        outcome = quantize(plan_of({"*": "int8-weight", "mlp": "int4"}))
    assert not [one for one in shown if "no effect" in str(one.message)]
    [line] = [line for line in outcome.err.splitlines() if "no effect" in line]
    assert line.startswith("narrowbit: plan.json: rule 'mlp' (int4) has no effect")


def test_none_drops_the_calibration_and_streams(quantize, models, tmp_path):
    plan = plan_of(MIXED, calibration={"source": "inputs"})
    assert json.loads(quantize(plan, "--calibration none").out)["streamed"]
    assert Plan.load("out") == Plan.from_dict(plan_of(MIXED))
    in_memory = narrowbit.quantize(narrowbit.load(models / "chat"), plan_of(MIXED))
    assert_same_tensors(saved(in_memory, tmp_path / "python"), tmp_path / "out")


def test_int4_takes_calibration(run, models, tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    options = "--scheme", "int4", "--calibration", tmp_path / "book.txt"
    outcome = run("quantize", models / "llama", *options, "-o", tmp_path / "out")
    assert "Rounded 14 layers with error compensation" in outcome.out


@pytest.mark.parametrize(
    ("rules", "is_streamed"),
    [({"attn": "int8", "*": "int4"}, True), ({"text_encoder_2.*.q": "int8"}, False)],
)
def test_a_pipeline(quantize, rules, is_streamed, tmp_path):
    pytest.importorskip("diffusers", reason="needs the diffusion extra")
    from diffusion.support import tensors_of
    from tiny_pipelines import tiny_pipeline

    tiny_pipeline("flux").save_pretrained("flux")
    assert json.loads(quantize(plan_of(rules), model="flux").out)["streamed"] == is_streamed
    assert Plan.load("out") == Plan.from_dict(plan_of(rules))
    loaded = narrowbit.load("out")
    assert bool(families(loaded.transformer)) == is_streamed
    assert tensors_of(loaded) == tensors_of(narrowbit.quantize(narrowbit.load("flux"), Path("out")))


@pytest.mark.parametrize(
    ("plan", "options", "cause"),
    [
        (plan_of(MIXED), "--scheme int8", "exactly one of --scheme and --plan"),
        (plan_of(MIXED), "--skip mlp", "--skip cannot go with a plan"),
        (plan_of(MIXED), "--format bitsandbytes", "for int8 and int4"),
        ("absent.json", "", "plan file 'absent.json' does not exist"),
        (".", "", "narrowbit-plan.json' does not exist"),
        (plan_of({"typo": "int8"}), "--calibration self", "plan.json: rule 'typo' (int8) matches"),
        (plan_of(MIXED, {"typo": "int8"}), "--calibration self", "matches no attention block"),
        (plan_of({"*": "fp8-static"}), "", "records no calibration, but fp8-static needs"),
        (plan_of({"*": "fp8-static"}), "--calibration none", "needs a FILE or self"),
        (plan_of({"*": "fp8-weight"}), "--calibration self", "has no use with a plan"),
        (plan_of(MIXED, calibration={"source": "inputs"}), "", "give --calibration"),
        (plan_of(MIXED, calibration={"source": "gone.txt"}), "", "'gone.txt', which is not a file"),
    ],
)
def test_refused_before_the_weights_are_read(quantize, plan, options, cause, monkeypatch):
    monkeypatch.setattr(model_loading, "load", lambda *_, **__: pytest.fail("read the weights"))
    assert cause in quantize(plan, options).refusal()
    assert not Path("out").exists()
