"""`quantize(..., attention="int8")`, and how a checkpoint keeps that choice."""

import json

import pytest
import torch
import transformers

import narrowbit
from narrowbit._cli import main
from tiny_models import tiny_model, token_ids


@pytest.mark.parametrize(("architecture", "calls"), [("llama", 2), ("bert", 2), ("t5", 6)])
def test_every_layer_is_switched(forced, choices, architecture, calls):
    model = tiny_model(architecture, attn_implementation="eager")
    narrowbit.quantize(torch.nn.Sequential(model), "int8", attention="int8")
    options = {"decoder_input_ids": token_ids()} if architecture == "t5" else {}
    with torch.no_grad():
        model(token_ids(), **options)
    assert choices() == ["int8"] * calls


@pytest.mark.parametrize(
    ("make", "choice", "message"),
    [
        (tiny_model, "fp8", "`attention` is 'fp8'"),
        (tiny_model, True, "`attention` is True"),
        (lambda: tiny_model("mamba"), "int8", "but MambaForCausalLM does not"),
        (lambda: tiny_model(attn_logit_softcapping=50.0), "int8", "caps its attention scores"),
        (lambda: torch.nn.Sequential(torch.nn.Linear(32, 32)), "int8", "no transformers or"),
    ],
)
def test_a_refused_model_is_unchanged(make, choice, message):
    model = make()
    before = str(model), str(vars(getattr(model, "config", model)))
    with pytest.raises(ValueError, match=message):
        narrowbit.quantize(model, "int8", attention=choice)
    assert (str(model), str(vars(getattr(model, "config", model)))) == before


def implementation(folder, **options):
    return narrowbit.load(folder, **options).config._attn_implementation


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_a_checkpoint_keeps_the_choice(tmp_path, forced, scheme):
    model = narrowbit.quantize(tiny_model(), scheme, attention="int8")
    narrowbit.save(model, tmp_path / "a")
    loaded = narrowbit.load(tmp_path / "a")
    assert loaded.config._attn_implementation == "narrowbit"
    with torch.no_grad():
        assert torch.equal(loaded(token_ids()).logits, model(token_ids()).logits)
    assert implementation(tmp_path / "a", attn_implementation="eager") == "eager"
    assert transformers.AutoConfig.from_pretrained(tmp_path / "a")._attn_implementation is None

    loaded.save_pretrained(tmp_path / "b")
    assert implementation(tmp_path / "b") == "narrowbit"
    loaded.set_attn_implementation("sdpa")
    narrowbit.save(loaded, tmp_path / "c")
    assert implementation(tmp_path / "c") == "sdpa"


def test_an_unknown_saved_choice_is_refused(tmp_path):
    tiny_model(narrowbit_attention="int2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"config\.json: narrowbit_attention is 'int2'"):
        narrowbit.load(tmp_path)


def test_the_command(tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path / "float")
    command = ["quantize", str(tmp_path / "float"), "--scheme", "nf4", "-o", str(tmp_path / "out")]
    assert main([*command, "--attention", "fp8"]) == 2
    assert "--attention is 'fp8'" in capsys.readouterr().err
    assert main([*command, "--attention", "int8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["attention"] == "int8"
    assert implementation(tmp_path / "out") == "narrowbit"
