import dataclasses
import json

import pytest
import torch

import narrowbit
from checkpoint.support import contents, output, saved
from narrowbit import Plan
from narrowbit._calibration import study_model
from narrowbit._nn import SCHEMES
from narrowbit._plan import CalibrationRecord
from narrowbit._quantize import plan_candidates, quantize_with_report
from plans.support import families, plan_of
from tiny_models import relative_error, tiny_model, token_ids

pytestmark = pytest.mark.filterwarnings("error:.*(plan|vLLM)", "ignore:transformers alone")

MIXED = {"0.mlp.down_proj": "float", "self_attn": "int8", "*": "int4"}


@pytest.mark.parametrize(
    ("architecture", "rules"),
    [
        ("llama", MIXED),
        ("gpt2", {"0.mlp": "float", "attn": "fp8", "*": "int4"}),
        ("mixtral", {"0.mlp.experts": "int4", "o_proj": "float", "*": "int8"}),
        ("mixtral", {"1.mlp": "float", "*": "fp8"}),
    ],
)
@pytest.mark.parametrize("calibration", [None, [token_ids(4, 48)]], ids=["plain", "calibrated"])
def test_mixed_checkpoints_load_to_the_same_outputs(architecture, rules, calibration, tmp_path):
    model = narrowbit.quantize(tiny_model(architecture), plan_of(rules), calibration=calibration)
    assert 0 < relative_error(output(model), output(tiny_model(architecture))) < 0.15
    loaded = narrowbit.load(saved(model, tmp_path / "out"))
    assert families(loaded) == families(model)
    assert torch.equal(output(loaded), output(model))
    assert Plan.load(tmp_path / "out").rules == Plan.from_dict(plan_of(rules)).rules


def test_a_replay_needs_the_inputs_and_notices_others(tmp_path):
    inputs = [token_ids()]
    model = tiny_model()
    report = quantize_with_report(model, plan_of(MIXED), calibration=inputs)
    assert set(report.compensated) == {n for n, own in families(model).items() if own == "int4"}
    first = saved(model, tmp_path / "first")
    with pytest.raises(ValueError, match="calibrated on inputs that it does not hold"):
        narrowbit.quantize(tiny_model(), str(first / "narrowbit-plan.json"))

    holding = dataclasses.replace(Plan.load(first), inputs=inputs)
    again = saved(narrowbit.quantize(tiny_model(), holding), tmp_path / "again")
    assert contents(again) == contents(first)

    with pytest.warns(UserWarning, match="not the model that was gated"):
        other = narrowbit.quantize(tiny_model(), first, calibration=[token_ids(seed=1)])
    assert Plan.load(saved(other, tmp_path / "other")).calibration != holding.calibration


def test_a_study_of_more_schemes_gives_the_bytes_of_a_replay(tmp_path):
    model, inputs = tiny_model(), [token_ids()]
    layers = plan_candidates(model, None).layers
    wanted = {name: [SCHEMES["int8"], SCHEMES["int4"]] for name in layers}
    with torch.no_grad():
        study = study_model(model, layers, wanted, inputs, None, lambda *_: None, smooths=True)
    record = CalibrationRecord("inputs", study.fingerprint)
    plan = dataclasses.replace(Plan.from_dict(plan_of(MIXED)), calibration=record)
    quantize_with_report(model, plan, study=study)
    replayed = narrowbit.quantize(tiny_model(), plan, calibration=inputs)
    assert contents(saved(model, tmp_path / "a")) == contents(saved(replayed, tmp_path / "b"))


def test_a_file_needs_a_tokenizer(tmp_path):
    (tmp_path / "book.txt").write_text("Some text.")
    with pytest.raises(ValueError, match=r"book\.txt needs a tokenizer"):
        narrowbit.quantize(tiny_model(), "int4", calibration=tmp_path / "book.txt")


def test_attention_by_block_is_saved(tmp_path):
    model = tiny_model()
    report = quantize_with_report(model, plan_of({"*": "int8"}, {"layers.1": "int8"}))
    assert report.attention_blocks == ["model.layers.1.self_attn"]
    config = json.loads((saved(model, tmp_path / "out") / "config.json").read_text())
    assert "layers.1.self_attn" in str(config["narrowbit_attention"])
    assert "layers.0" not in str(config["narrowbit_attention"])


@pytest.mark.parametrize("edit", [b"", b"of a later release"])
def test_a_loaded_model_is_saved_with_its_plan(edit, tmp_path):
    model = narrowbit.quantize(tiny_model(), plan_of({"mlp": "int8"}), calibration=[token_ids()])
    first = saved(model, tmp_path / "first")
    with (first / "narrowbit-plan.json").open("ab") as file:
        file.write(edit)
    loaded = narrowbit.load(first)
    assert contents(saved(loaded, tmp_path / "again")) == contents(first)
    more = saved(narrowbit.quantize(loaded, "fp8"), tmp_path / "more")
    assert "narrowbit-plan.json" not in contents(more)


def test_a_plan_that_no_longer_gives_the_model_is_not_saved(tmp_path):
    model = narrowbit.optimize(narrowbit.quantize(tiny_model(), plan_of({"mlp": "int8"})))
    folder = saved(model, tmp_path / "out")
    assert (folder / "narrowbit-plan.json").is_file()
    for name in ("narrowbit-report.html", "narrowbit-report.json", "notes.txt"):
        (folder / name).touch()
    narrowbit.save(narrowbit.quantize(model, plan_of({"*": "fp8"})), folder, force=True)
    assert [name for name in contents(folder) if name.startswith("n")] == ["notes.txt"]


def test_a_plan_is_not_saved_once_a_layer_has_another_scheme(tmp_path):
    model = narrowbit.quantize(tiny_model(), plan_of({"mlp": "int4"}))
    layer = tiny_model().model.layers[0].mlp.down_proj
    model.model.layers[0].mlp.down_proj = narrowbit.QuantizedLinear.from_float(layer, "int8")
    assert "narrowbit-plan.json" not in contents(saved(model, tmp_path / "out"))
