"""`narrowbit.tune` and `narrowbit tune` on a small language model."""

import copy
import json

import pytest
import torch
import transformers

import narrowbit
from narrowbit._attention.models import switch
from narrowbit._calibration import four_bit
from narrowbit._cli import main
from narrowbit._tune import survey
from narrowbit._tune.language import LanguageSubject
from tiny_models import relative_error, tiny_model, tiny_tokenizer, token_ids

SENSITIVE = "model.layers.1.mlp.down_proj"


def flags(data):
    return [f"--{key.replace('_', '-')}={value}" for key, value in data.items()]


def schemes_of(model):
    layers = {name: one for name, one in model.named_modules() if name.endswith("_proj")}
    return {
        name: layer.scheme.name.split()[0] if hasattr(layer, "scheme") else "float"
        for name, layer in layers.items()
    }


def weight_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def wastes_no_room(tuning, limit):
    """One upgrade can halve a tiny model's KL, so the plan just below may be the one near it."""
    chosen = tuning["gated"][-1]["weight_bytes"]
    sizes = [point["weight_bytes"] for point in tuning["estimates"]]
    next_smaller = sizes[sizes.index(chosen) - 1]
    return any(
        point["weight_bytes"] in (chosen, next_smaller) and point["value"] >= 0.88 * limit
        for point in tuning["searched"] + tuning["gated"]
    )


@pytest.fixture(scope="module")
def int4_kl(files):
    data = {"calibration": files / "calibration.txt", "text": files / "text.txt"}
    return narrowbit.gate(files / "llama", scheme="int4", max_tokens=1024, **data)["kl_mean"]


def test_the_command_writes_a_mixed_checkpoint_that_passes_and_replays(
    files, data, int4_kl, tmp_path, capsys
):
    source, tuned, limit = str(files / "llama"), tmp_path / "tuned", int4_kl / 3
    status = main(["tune", source, "-o", str(tuned), f"--max-kl={limit}", *flags(data), "--json"])
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert (status, report["passed"]) == (0, True)
    assert report["kl_mean"] <= limit
    assert wastes_no_room(report["cases"][0]["tuning"], limit)
    assert " left" in err
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]
    assert json.loads((tuned / "narrowbit-report.json").read_text()) == report
    assert "<svg" in (tuned / "narrowbit-report.html").read_text()

    again = narrowbit.gate(source, tuned, text=data["text"], max_tokens=1024)
    assert again["kl_mean"] == pytest.approx(report["kl_mean"], rel=1e-3)
    model = narrowbit.load(tuned)
    schemes = schemes_of(model)
    assert schemes[SENSITIVE] != "int4"
    assert {"int4", "int8-weight"} <= set(schemes.values())
    for name in schemes:
        for part, sibling in (("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj")):
            assert schemes[name] == schemes[name.replace(part, sibling)]
    assert report["cases"][0]["tuning"]["gated"][-1]["weight_bytes"] == weight_bytes(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tuned, device_map="cpu")
    assert relative_error(plain(token_ids()).logits, model.cpu()(token_ids()).logits) < 1e-4

    plan, replay = tuned / "narrowbit-plan.json", tmp_path / "replay"
    assert main(["quantize", source, "--plan", str(plan), "-o", str(replay)]) == 0
    for name in ("model.safetensors", "config.json", "narrowbit-plan.json", "tokenizer.json"):
        assert (replay / name).read_bytes() == (tuned / name).read_bytes()


def test_a_model_object_is_left_as_it_was_and_takes_its_plan(files, data, int4_kl, device):
    model = narrowbit.load(files / "llama").to(device)
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        plan = narrowbit.tune(model, max_kl=int4_kl / 3, **data)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert set(schemes_of(model).values()) == {"float"}
    candidate = narrowbit.quantize(copy.deepcopy(model), plan)
    report = narrowbit.gate(model, candidate, text=data["text"], max_tokens=1024)
    assert report["kl_mean"] == pytest.approx(plan.report["kl_mean"], rel=0.01)


def test_a_loose_limit_gives_four_bits_throughout(files, data, int4_kl):
    plan = narrowbit.tune(files / "llama", max_kl=2 * int4_kl, **data)
    assert [(rule.pattern, rule.scheme) for rule in plan.rules] == [("*", "int4")]
    assert plan.report["kl_mean"] == pytest.approx(int4_kl)


def test_the_gate_tightens_a_plan_that_the_search_took_for_good(files, data, int4_kl, monkeypatch):
    measure = LanguageSubject.measure
    monkeypatch.setattr(LanguageSubject, "measure", lambda *given: measure(*given) / 3)
    plan = narrowbit.tune(files / "llama", max_kl=int4_kl / 5, **data)
    first, *_, last = plan.report.cases[0].tuning.gated
    assert first.value > int4_kl / 5 >= last.value == plan.report["kl_mean"]
    assert first.weight_bytes < last.weight_bytes


def test_a_limit_on_perplexity_is_the_only_one(files, data):
    plan = narrowbit.tune(files / "llama", max_ppl_ratio=1.001, **data)
    limits = {one.key: one.limit for one in plan.report.cases[0].metrics if one.limit is not None}
    assert limits == {"perplexity_ratio": 1.001}
    assert plan.report["perplexity_ratio"] <= 1.001


def test_a_budget_buys_the_best_quality(files, data, int4_kl, tmp_path):
    sizes = [
        weight_bytes(narrowbit.quantize(narrowbit.load(files / "llama"), s))
        for s in ("int4", "int8")
    ]
    budget = sum(sizes) // 2
    plan = narrowbit.tune(files / "llama", tmp_path / "out", max_size=f"{budget / 1e3}kB", **data)
    assert sizes[0] < weight_bytes(narrowbit.load(tmp_path / "out")) == plan.report["weight_bytes"]
    assert (tmp_path / "out" / "model.safetensors").stat().st_size <= budget
    assert plan.report["kl_mean"] < 0.6 * int4_kl


@pytest.mark.parametrize("limit", ["--max-kl=0", "--max-size=20kB"])
def test_an_impossible_limit_exits_1_with_the_closest_plan(files, data, limit, tmp_path, capsys):
    status = main(["tune", str(files / "llama"), "-o", str(tmp_path / "out"), limit, *flags(data)])
    out, err = capsys.readouterr()
    assert (status, "FAIL" in out.splitlines()[-1]) == (1, True)
    assert "int4" in out or "int8-weight" in out
    assert "closest is in" in err
    assert not (tmp_path / "out").exists()
    assert not [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("config.json")]
    closest = narrowbit.quantize(narrowbit.load(files / "llama"), tmp_path / "out.tuning")
    left_float = list(schemes_of(closest).values()).count("float")
    assert left_float >= 18 if "kl" in limit else left_float == 0


def test_python_raises_for_an_impossible_limit(files, data):
    with pytest.raises(narrowbit.UnmetLimitError, match=r"no plan meets the limit.*KL") as raised:
        narrowbit.tune(files / "llama", max_kl=0, **data)
    assert not raised.value.plan.report


def test_an_interrupted_search_resumes(files, data, int4_kl, tmp_path, monkeypatch, capsys):
    def command(folder, source=files / "llama"):
        limit = f"--max-kl={int4_kl / 3}"
        return main(["tune", str(source), "-o", str(tmp_path / folder), limit, *flags(data)])

    def counting(module, name, stop=None):
        calls, work = [], getattr(module, name)

        def counted(*arguments):
            if len(calls) == stop:
                calls.append(None)
                raise KeyboardInterrupt
            calls.append(None)
            return work(*arguments)

        monkeypatch.setattr(module, name, counted)
        return calls

    assert command("straight") == 0
    blocks, probes = counting(four_bit, "_round_block", 2), counting(survey, "probe_harms", 5)
    assert command("resumed") == 130
    assert "resumes" in capsys.readouterr().err
    assert command("resumed") == 130
    assert not (tmp_path / "resumed").exists()
    damaged = max((tmp_path / "resumed.tuning").iterdir(), key=lambda file: file.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x7f")
    assert command("resumed") == 0
    # Each step ran once, but for the two that were interrupted and the one that was damaged.
    assert (len(blocks), len(probes)) == (3 + 2, 8 + 1)
    weights = [
        (tmp_path / one / "model.safetensors").read_bytes() for one in ("straight", "resumed")
    ]
    assert weights[0] == weights[1]
    assert not (tmp_path / "resumed.tuning").exists()


def test_the_work_of_other_weights_is_not_reused(files, data, tmp_path):
    model = narrowbit.load(files / "llama")
    with pytest.raises(narrowbit.UnmetLimitError):
        narrowbit.tune(model, tmp_path / "out", max_size=1, **data)
    with torch.no_grad():
        model.get_submodule(SENSITIVE).weight.neg_()
    resumed = narrowbit.tune(model, tmp_path / "out", max_size="1GB", schemes="int4", **data)
    fresh = narrowbit.tune(model, max_size="1GB", schemes="int4", **data)
    assert resumed.report["kl_mean"] == fresh.report["kl_mean"]


def test_speed_follows_the_measured_times(files, data, int4_kl, monkeypatch):
    def seconds(variants, attention, run, progress):
        times = {"int4": 3.0, "int8-weight": 4.0, "int8": 1.0, "fp8": 5.0, "float": 2.0}
        found = {(name, own): time for name in variants.wanted for own, time in times.items()}
        found |= {(name, "float"): 0.5 for name in variants.wanted if "o_proj" in name}
        return found | {(name, "float"): 2.0 for name in attention} | {(attention[0], "int8"): 1.0}

    monkeypatch.setattr(survey, "module_seconds", seconds)
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")
    plan = narrowbit.tune(files / "llama", max_kl=10 * int4_kl, goal="speed", **data)
    schemes = schemes_of(narrowbit.quantize(narrowbit.load(files / "llama"), plan))
    assert schemes == {name: "float" if "o_proj" in name else "int8" for name in schemes}
    switched = [rule.pattern for rule in plan.attention if rule.scheme == "int8"]
    assert switched == ["model.layers.0.self_attn"]


@pytest.mark.parametrize(("architecture", "calibration"), [("gpt2", "self"), ("mixtral", "inputs")])
def test_other_architectures_and_data(architecture, calibration, device):
    model = tiny_model(architecture, dtype=torch.bfloat16, initializer_range=0.06).to(device)
    inputs = "self" if calibration == "self" else [{"input_ids": token_ids(8, 64)}]
    budget = int(0.5 * weight_bytes(model))
    options = {"tokenizer": tiny_tokenizer(), "max_tokens": 256, "window": 32}
    plan = narrowbit.tune(
        model,
        max_size=budget,
        calibration=inputs,
        skip=["layers.0.self_attn"] if architecture == "mixtral" else None,
        **options,
    )
    assert plan.calibration.source == calibration
    assert weight_bytes(narrowbit.quantize(model, plan)) == plan.report["weight_bytes"] <= budget


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a limit: --max-kl, --max-ppl-ratio or --max-size"),
        (["--max-kl=1", "--max-ppl-ratio=2"], "one limit on quality"),
        (["--max-lpips=0.1"], "--max-lpips is for pipelines"),
        (["--max-kl=-1"], "--max-kl is -1.0"),
        (["--max-kl=nan"], "--max-kl is nan"),
        (["--max-ppl-ratio=0.02"], "the float model has 1"),
        (["--max-size=150"], "a size with its unit"),
        (["--max-size=4 parsecs"], "a size with its unit"),
        (["--max-size=1GB", "--goal=speed"], "not for speed"),
        (["--max-kl=1", "--goal=fast"], "one of size, speed"),
        (["--max-kl=1", "--tokens-per-call=4"], "--goal speed"),
        (["--max-kl=1", "--goal=speed", "--tokens-per-call=65"], "context is too short"),
        (["--max-kl=1", "--scheme=nf4"], "--scheme is 'nf4'"),
        (["--max-kl=1", "--calibration=none"], "a search needs data"),
        (["--max-kl=1", "--calibration=absent.txt"], "does not exist"),
        (["--max-kl=1", "--text=absent.txt"], "No such file"),
        (["--max-kl=1", "--calibration={text}", "--text={text}"], "shares its text"),
        (["--max-kl=1", "--skip=nothing"], "matches no module"),
        (["--max-kl=1", "--report=report.pdf"], "must end in"),
    ],
)
def test_bad_input_is_refused_before_any_work(files, arguments, cause, tmp_path, capsys):
    arguments = [argument.format(text=files / "text.txt") for argument in arguments]
    status = main(["tune", str(files / "llama"), "-o", str(tmp_path / "out"), *arguments])
    out, err = capsys.readouterr()
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]
    assert not any(tmp_path.iterdir())


def test_a_model_in_training_mode_is_searched_without_dropout():
    model = tiny_model("gpt2", resid_pdrop=0.5)
    with torch.inference_mode():
        inputs = [token_ids()]
    options = {"tokenizer": tiny_tokenizer(), "max_tokens": 16, "window": 16, "schemes": "int4"}
    searched = [
        narrowbit.tune(model.train(mode), max_kl=1, calibration=inputs, **options)
        .report.cases[0]
        .tuning.searched
        for mode in (False, True)
    ]
    assert searched[0] == searched[1]
    assert model.training


def test_a_short_calibration_file_will_do_and_force_replaces_a_checkpoint(files, tmp_path):
    (tmp_path / "short.txt").write_text("Hello there.")
    options = {"calibration": tmp_path / "short.txt", "text": files / "text.txt", "max_tokens": 64}
    for scheme in ("int4", "int8-weight"):
        narrowbit.tune(
            files / "llama", tmp_path / "out", max_kl=1, schemes=scheme, force=True, **options
        )
        assert set(schemes_of(narrowbit.load(tmp_path / "out")).values()) == {scheme}


def test_objects_and_texts_that_would_mislead_are_refused(files):
    with torch.inference_mode():
        model = tiny_model()
    with pytest.raises(ValueError, match=r"loaded under torch\.inference_mode"):
        narrowbit.tune(model, max_kl=1)
    switch(model := tiny_model(), ["model.layers.0.self_attn"])
    with pytest.raises(ValueError, match="8-bit attention already"):
        narrowbit.tune(model, max_kl=1)
    text = files / "text.txt"
    with pytest.raises(ValueError, match="shares its text"):
        narrowbit.tune(files / "llama", max_kl=1, text=text, calibration=[text.read_text()])


def test_a_quantized_model_and_a_taken_folder_are_refused(files, tmp_path):
    model = narrowbit.quantize(narrowbit.load(files / "llama"), "int8", skip=["mlp"])
    narrowbit.save(model, tmp_path / "int8")
    for given in (model, tmp_path / "int8"):
        with pytest.raises(ValueError, match="quantized already"):
            narrowbit.tune(given, max_kl=1)
    with pytest.raises(FileExistsError, match="force"):
        narrowbit.tune(files / "llama", tmp_path / "int8", max_kl=1)
    with pytest.raises(FileExistsError, match="holds the source"):
        narrowbit.tune(files / "llama", files / "llama", max_kl=1, force=True)
