import re
import shutil

import pytest
import torch

import narrowbit
from checkpoint.support import edited_json, quantized, saved
from tiny_models import BOS, tiny_tokenizer


def greedy_text(folder, ids, count, device="cpu"):
    model = narrowbit.optimize(narrowbit.load(folder, device_map=device))
    inputs = torch.tensor([ids], device=device)
    written = model.generate(inputs, max_new_tokens=count, do_sample=False)[0]
    new = written[1:] if model.config.is_encoder_decoder else written[len(ids) :]
    return tiny_tokenizer().decode(new, skip_special_tokens=True) + "\n"


def encode(text):
    return tiny_tokenizer().encode(text)


@pytest.fixture
def int8_folder(tmp_path):
    tiny_tokenizer().save_pretrained(saved(quantized(), tmp_path))
    return tmp_path


def test_text_on_stdout_and_figures_on_stderr(run, int8_folder, device):
    outcome = run("generate", int8_folder, "héllo", "--max-new-tokens", 9, "--device", device)
    assert outcome.status == 0
    assert outcome.out == greedy_text(int8_folder, encode("héllo"), 9, device)
    figures = r"9 tokens, [\d.]+ tokens/s, .*; weights [\d.]+ kB, peak memory [\d.]+ [kMG]B on "
    assert re.fullmatch(f"{figures}{device}\n", outcome.err)


def test_sequence_to_sequence(run, models):
    outcome = run("generate", models / "t5", "hello", "--max-new-tokens", 4, "--device", "cpu")
    assert outcome.out == greedy_text(models / "t5", encode("hello"), 4)
    assert outcome.err.startswith("4 tokens")


def test_chat_template_and_greedy_whatever_the_generation_config(run, models):
    command = ("generate", models / "chat", "hi", "--max-new-tokens", 12, "--device", "cpu")
    templated = greedy_text(models / "chat", [BOS, *encode("Q: hi A:")], 12)
    plain = greedy_text(models / "chat", [BOS, *encode("hi")], 12)
    assert run(*command).out == templated != plain
    assert run(*command, "--no-chat").out == plain
    sampled = [run(*command, "--temperature", 2, "--seed", seed).out for seed in (0, 0, 1)]
    assert templated != sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 5.0},
        {"no_repeat_ngram_size": 2},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3},
        {"stop_strings": ["never written"]},
    ],
    ids=str,
)
def test_penalties_and_searches_in_the_generation_config(run, models, settings, tmp_path):
    folder = shutil.copytree(models / "llama", tmp_path / "model")
    with edited_json(folder / "generation_config.json") as config:
        config.update(settings)
    outcome = run("generate", folder, "Hello", "--max-new-tokens", 24, "--device", "cpu")
    assert outcome.out == greedy_text(models / "llama", encode("Hello"), 24)
    assert outcome.err.startswith("24 tokens")


def test_the_generation_config_chooses_the_stop_token(run, models, tmp_path):
    folder = shutil.copytree(models / "llama", tmp_path / "model")
    with edited_json(folder / "generation_config.json") as config:
        config["eos_token_id"] = list(range(BOS))
    assert run("generate", folder, "Hello").err.startswith("1 token,")


@pytest.mark.parametrize("fields", [{"hidden_act": "unknown"}, {"num_key_value_heads": 0}])
def test_config_that_builds_no_model(run, models, fields, tmp_path):
    folder = shutil.copytree(models / "llama", tmp_path / "model")
    with edited_json(folder / "config.json") as config:
        config.update(fields)
    assert str(folder) in run("generate", folder, "hi").refusal()


def test_tensors_that_the_model_drops_are_reported(run, models, tmp_path):
    folder = shutil.copytree(models / "llama", tmp_path / "model")
    with edited_json(folder / "config.json") as config:
        config["num_hidden_layers"] = 1
    log = run("generate", folder, "hi", "--max-new-tokens", 1).err
    assert "LlamaForCausalLM does not use tensor model.layers.1." in log
    assert "(and 8 more)" in log


def test_context(run, models):
    refusal = run("generate", models / "gpt2", "x" * 128).refusal()
    assert "PROMPT has 128 tokens, but the model's context holds 128" in refusal
    outcome = run("generate", models / "gpt2", "x" * 127)
    assert outcome.status == 0
    assert outcome.err.startswith("Stopped at the end of the model's context.\n1 token,")


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        ("absent", ["hi"], "does not exist"),
        ("no tokenizer", ["hi"], "has no tokenizer"),
        ("bert", ["hi"], "is a BertModel, which cannot write text"),
        ("llama", [], "PROMPT"),
        ("llama", [""], "PROMPT is empty"),
        ("llama", ["caf\udce9"], "not valid UTF-8"),
        ("llama", ["hi", "--max-new-tokens", "0"], "--max-new-tokens"),
        ("llama", ["hi", "--temperature", "nan"], "--temperature is nan"),
    ],
)
def test_bad_input(run, models, model, arguments, cause):
    assert cause in run("generate", models / model, *arguments).refusal()


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("model.safetensors", "model.safetensors is truncated"),
        ("config.json", "config.json is not valid JSON"),
        ("generation_config.json", "generation_config.json is not valid JSON"),
        ("tokenizer.json", "tokenizer.json is not valid JSON"),
        ("chat_template.jinja", "chat template failed"),
    ],
)
def test_file_cut_short(run, models, file, cause, tmp_path):
    folder = shutil.copytree(models / "chat", tmp_path / "model")
    (folder / file).write_bytes((folder / file).read_bytes()[:20])
    assert cause in run("generate", folder, "hi").refusal()


def test_debug_log_names_the_kernel_of_each_linear_call(run, int8_folder, monkeypatch):
    monkeypatch.setenv("NARROWBIT_LOG", "debug")
    log = run("generate", int8_folder, "hi", "--max-new-tokens", 1, "--no-optimize").err
    assert len(re.findall(r"^narrowbit: linear \[1, 2, \d+\] x \[.*\]: \w+", log, re.M)) == 14
    monkeypatch.setenv("NARROWBIT_LOG", "loud")
    assert "NARROWBIT_LOG is 'loud'" in run("doctor").refusal()
