import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import narrowbit
from checkpoint.support import block, contents, output, schemes
from narrowbit._checkpoint import models as model_loading
from narrowbit._nn import SCHEMES
from tiny_models import relative_error, tiny_model, tiny_tokenizer

TEXT = "Über den Wolken muß die Freiheit wohl grenzenlos sein.\n" * 8


@pytest.fixture
def quantize(run, models, tmp_path):
    def quantize(model, scheme, *options):
        return run("quantize", models / model, "--scheme", scheme, "-o", tmp_path / "out", *options)

    return quantize


def test_writes_a_whole_checkpoint(quantize, models, device, tmp_path):
    outcome = quantize("chat", "fp8", "--skip", "down_proj", "--skip", "*.o_*", "--device", device)
    assert outcome.status == 0
    assert outcome.out.startswith("Quantized 10 layers to fp8")
    assert "Quantizing" in outcome.err
    model = narrowbit.load(tmp_path / "out")
    assert relative_error(output(model), output(narrowbit.load(models / "chat"))) < 0.1
    assert model.generation_config.temperature == 5.0
    assert "Q: " in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.parametrize("scheme", ["nf4", "fp4", "int4"])
def test_four_bits_are_saved_and_generate(quantize, run, scheme, device, tmp_path):
    report = json.loads(quantize("chat", scheme, "--json", "--device", device).out)
    assert (report["calibration"], report["weight_only"]) == ("none", [])
    assert {own.packing for own in schemes(narrowbit.load(tmp_path / "out")).values()} == {scheme}
    outcome = run("generate", tmp_path / "out", "Hello", "--max-new-tokens", 3, "--device", device)
    assert outcome.status == 0
    assert "tokens/s" in outcome.err


def test_format(quantize, run, tmp_path):
    assert (
        "needs to be bitsandbytes for nf4" in quantize("chat", "nf4", "--format", "quark").refusal()
    )
    assert "or quark for fp8" in quantize("chat", "fp8", "--format", "gguf").refusal()
    assert quantize("chat", "int8-static", "--format", "quark").status == 0
    assert block(tmp_path / "out")["quant_method"] == "quark"
    assert run("generate", tmp_path / "out", "Hello", "--max-new-tokens", 3).status == 0


def test_int8_calibrates_itself_and_keeps_the_dtype(quantize, tmp_path):
    report = json.loads(quantize("chat", "int8", "--json").out)
    assert (report["version"], report["calibration"]) == (1, "self")
    assert report["calibration_inputs"] > 0
    file = tmp_path / "out" / "model.safetensors"
    assert report["saved_bytes"] == file.stat().st_size < report["source_bytes"]
    dtypes = {t.dtype for name, t in load_file(file).items() if not name.endswith("_scale")}
    assert dtypes == {torch.int8, torch.bfloat16}
    assert narrowbit.load(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("model", "scheme", "options", "calibration"),
    [
        ("gpt2", "fp8-static", [], "self"),
        ("llama", "int8", ["--calibration", "none"], "none"),
        ("llama", "fp8", [], "self"),
        ("llama", "fp8-block", [], "none"),
        ("bert", "int8", [], "none"),
        ("t5", "int8", [], "none"),
        ("no tokenizer", "int8-weight", [], "none"),
    ],
)
def test_default_calibration(quantize, model, scheme, options, calibration):
    report = json.loads(quantize(model, scheme, "--json", *options).out)
    assert report["calibration"] == calibration
    assert (report["calibration_inputs"] > 0) == (calibration == "self")


@pytest.mark.parametrize("model", ["llama", "bert", "t5"])
def test_calibration_file(quantize, model, tmp_path):
    text, results = tmp_path / "sample text.txt", []
    for data in (TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-16"), b"other words"):
        text.write_bytes(data)
        assert quantize(model, "int8-static", "--calibration", text, "--force").status == 0
        results.append(contents(tmp_path / "out"))
    assert results[0] == results[1] != results[2]


def test_force(quantize, run, tmp_path):
    quantize("llama", "fp8")
    assert "--force" in quantize("llama", "int8-weight").refusal()
    assert quantize("llama", "int8-weight", "--force").status == 0
    assert set(schemes(narrowbit.load(tmp_path / "out")).values()) == {SCHEMES["int8-weight"]}
    again = run("quantize", tmp_path / "out", "--scheme", "fp8", "-o", tmp_path / "twice")
    assert "quantized already" in again.refusal()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("source --scheme int3 -o out", "'int3', but needs to be one of int8, fp8"),
        ("source -o out", "--scheme"),
        ("./absent --scheme fp8 -o out", "'./absent' does not exist"),
        ("notes --scheme fp8 -o out", "has no config.json"),
        ("source --scheme fp8 -o source --force", "holds the source"),
        ("source --scheme fp8 -o notes --force", "is not a checkpoint"),
        ("source --scheme fp8 -o notes/empty.txt", "is a file"),
        ("source --scheme int8 -o out --calibration absent.txt", "'absent.txt' does not exist"),
        ("source --scheme int8 -o out --calibration notes", "notes: Is a directory"),
        ("source --scheme int8 -o out --calibration notes/empty.txt", "holds no text"),
        ("source --scheme int8 -o out --calibration source/config.json", "has no tokenizer"),
        ("source --scheme int8-static -o out --calibration none", "needs a FILE or self"),
        ("source --scheme int8-weight -o out --calibration self", "has no use"),
        ("source --scheme fp8 -o out --device gpu", "needs to be cpu, cuda or cuda:N"),
        ("source --scheme fp8 -o out --device cuda:99", "--device is 'cuda:99'"),
    ],
)
def test_refused_before_the_model_loads(run, models, arguments, cause, tmp_path, monkeypatch):
    shutil.copytree(models / "no tokenizer", tmp_path / "source")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "empty.txt").touch()
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        model_loading, "load_model", lambda *_, **__: pytest.fail("loaded the model")
    )
    assert cause in run("quantize", *arguments.split()).refusal()
    assert contents(tmp_path) == before


def test_refused_once_the_model_is_known(quantize, tmp_path):
    assert "needs --calibration FILE" in quantize("bert", "int8-static").refusal()
    assert "'typo'" in quantize("llama", "fp8", "--skip", "typo").refusal()
    assert not list(tmp_path.iterdir())


def test_text_that_the_model_cannot_take(quantize, tmp_path):
    source, text = tmp_path / "source", tmp_path / "text.txt"
    tiny_model("gpt2", vocab_size=16).save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    text.write_text(TEXT, encoding="utf-8")
    refusal = quantize(source, "int8", "--calibration", text, "--device", "cpu").refusal()
    assert "failed on calibration input 0: IndexError" in refusal
    assert not (tmp_path / "out").exists()


def test_help_lists_every_scheme(run):
    words = run("quantize", "--help").out.replace(",", " ").replace(".", " ").split()
    assert set(SCHEMES) <= set(words)


@pytest.mark.parametrize("scheme", ["nf4", "int8"], ids=["streamed", "calibrated"])
def test_an_adapter_beside_the_model_is_not_dropped(run, models, scheme, tmp_path):
    peft = pytest.importorskip("peft", reason="needs the peft package")
    source = shutil.copytree(models / "llama", tmp_path / "tuned")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(narrowbit.load(source), lora).save_pretrained(source)
    line = run("quantize", source, "--scheme", scheme, "-o", tmp_path / "out").refusal()
    assert "holds a PEFT adapter" in line
    assert not (tmp_path / "out").exists()


def test_a_saved_plan_finds_the_text_that_lay_beside_the_first(run, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "book.txt").write_text(TEXT)
    rules = [{"pattern": "*", "scheme": "int4"}]
    plan = {"version": 1, "rules": rules, "calibration": {"source": "book.txt"}}
    (tmp_path / "d" / "plan.json").write_text(json.dumps(plan))
    for given, folder in (("d/plan.json", "first"), ("first", "second")):
        assert run("quantize", models / "llama", "--plan", given, "-o", folder).status == 0
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_errors_name_the_flag(quantize):
    assert "error: --skip has 'absent'" in quantize("llama", "nf4", "--skip", "absent").refusal()
