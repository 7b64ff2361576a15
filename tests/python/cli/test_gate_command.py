"""`narrowbit gate` on language models, and on suites of them."""

import errno
import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import narrowbit
from narrowbit._quality.language import scoring
from plans.support import plan_of
from tiny_models import tiny_tokenizer, token_ids

TEXT = "".join(f"Café {number} has {number**2} seats. \n" for number in range(40))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "other.txt").write_text(TEXT[::-1], encoding="utf-8")
    content = plan_of({"mlp": "int4", "*": "int8"}, calibration={"source": "other.txt"})
    (tmp_path / "plan.json").write_text(json.dumps(content))
    return tmp_path / "plan.json"


def figures(outcome):
    assert outcome.status in (0, 1), outcome.err
    [case] = json.loads(outcome.out)["cases"]
    return case["metrics"], case["layers"]


def test_the_verdict_is_the_exit_status(run, models, text, tmp_path):
    arguments = "gate", models / "llama", "--scheme", "nf4", "--text", text
    passed = run(*arguments)
    assert (passed.status, passed.out.split()[-1]) == (0, "PASS")
    reports = [tmp_path / "new" / f"gate.{suffix}" for suffix in ("md", "html", "xml", "json")]
    failed = run(*arguments, "--max-kl", "0", *(f"--report={path}" for path in reports))
    assert (failed.status, failed.out.split()[-1]) == (1, "FAIL")
    assert all("FAIL" in path.read_text(encoding="utf-8") for path in reports[:2])
    assert ElementTree.parse(reports[2]).find(".//failure") is not None
    assert json.loads(reports[3].read_bytes())["passed"] is False


def test_json_without_a_text(run, models, device):
    options = "--max-tokens", 256, "--json", "--device", device, "--dtype", "fp32"
    outcome = run("gate", models / "chat", models / "chat", *options)
    found = json.loads(outcome.out)
    keys = "passed", "perplexity_ratio", "kl_mean", "top1_agreement"
    assert (outcome.status, *map(found.get, keys)) == (0, True, 1, 0, 1)
    settings = found["cases"][0]["settings"]
    assert (settings["window"], settings["windows"], settings["dtype"]) == (128, 2, "float32")


@pytest.mark.parametrize(
    "choices",
    [
        ["--scheme", "fp8"],
        ["--scheme", "int8", "--calibration", "none", "--skip", "down_proj"],
        ["--scheme", "int8-static", "--calibration", "TEXT"],
        ["--scheme", "nf4"],
        ["--plan", "PLAN"],
        ["--plan", "PLAN", "--calibration", "none"],
    ],
    ids=" ".join,
)
def test_a_scheme_scores_what_quantize_writes(run, models, text, plan, tmp_path, choices, device):
    choices = [{"TEXT": tmp_path / "other.txt", "PLAN": plan}.get(word, word) for word in choices]
    model, written = models / "chat", tmp_path / "written"
    assert run("quantize", model, *choices, "-o", written, "--device", device).status == 0
    options = "--text", text, "--json", "--device", device
    direct = figures(run("gate", model, *choices, *options))
    assert direct == figures(run("gate", model, written, *options))
    assert direct[0]["kl_mean"]["value"] > 0


def test_a_plan_in_python_and_in_a_suite(models, text, plan):
    model, suite = models / "llama", plan.with_name("suite.toml")
    suite.write_text(
        f"[defaults]\nscheme = 'nf4'\n[[case]]\nid = 'a'\nmodel = '{model}'\nplan = 'plan.json'",
        encoding="utf-8",
    )
    candidate = narrowbit.quantize(narrowbit.load(model), plan)
    expected = narrowbit.gate(model, candidate, text=text)["kl_mean"]
    options = {"text": text, "optimize": False}
    for given in (plan, str(plan), narrowbit.Plan.load(plan)):
        report = narrowbit.gate(model, scheme=given, **options)
        assert (report["kl_mean"], report.cases[0].settings["plan"]) == (expected, str(plan))
    assert narrowbit.gate(suite, **options)["kl_mean"] == expected


def test_a_plan_that_holds_its_inputs(models, text):
    inputs = [token_ids(2, 16)]
    plan = narrowbit.Plan.from_dict(plan_of({"*": "int8-static"}, calibration={"source": "inputs"}))
    with pytest.raises(ValueError, match="inputs that it does not hold"):
        narrowbit.gate(models / "llama", scheme=plan, text=text)
    held = narrowbit.gate(models / "llama", scheme=replace(plan, inputs=inputs), text=text)
    given = narrowbit.gate(models / "llama", scheme=plan, calibration=inputs, text=text)
    assert held["kl_mean"] == given["kl_mean"] > 0


def test_a_text_is_scored_as_written_in_any_encoding(run, models, text):
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    outcome = run("gate", models / "llama", models / "no tokenizer", "--text", text, "--json")
    expected = narrowbit.gate(models / "llama", models / "llama", text=TEXT)
    assert json.loads(outcome.out)["reference_perplexity"] == expected["reference_perplexity"]


def swap_two_tokens(content):
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def lower_case(content):
    content["normalizer"] = {"type": "Lowercase"}


def add_token(content):
    content["model"]["vocab"]["new"] = 259


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (swap_two_tokens, "'a' is token 64 in only one"),
        (lower_case, "they split the same text differently"),
        (add_token, "one has 259 tokens and the other 260"),
        (None, "they put different special tokens"),
    ],
)
def test_different_tokenizers(run, models, tmp_path, change, cause):
    other = shutil.copytree(models / "llama", tmp_path / "other")
    if change is None:
        tiny_tokenizer(add_bos=True).save_pretrained(other)
    else:
        content = json.loads((other / "tokenizer.json").read_bytes())
        change(content)
        (other / "tokenizer.json").write_text(json.dumps(content))
    assert f"different tokenizers: {cause}" in run("gate", models / "llama", other).refusal()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("llama", "give a candidate or --scheme"),
        ("llama ./absent", "does not exist"),
        ("llama t5", "the candidate is a t5 model"),
        ("llama llama/config.json", "no image or clip"),
        ("llama --scheme fp8 --plan a.json", "give --scheme or --plan, not both"),
        ("llama --plan a.json --skip mlp", "--skip cannot go with a plan"),
        ("llama --plan a.json", "plan file 'a.json' does not exist"),
        ("llama --scheme fp7", "--scheme is 'fp7'"),
        ("llama --scheme nf4 --calibration self", "has no use with nf4"),
        ("llama llama --text llama/config.json --max-tokens 9", "too little text"),
        ("llama llama --text absent.txt", "absent.txt: No such file"),
        ("llama llama --text a.md --report a.md", "would replace a file that the gate reads"),
        ("llama llama --report llama/config.json", "one of a checkpoint's files"),
        ("llama --plan out --report out/narrowbit-plan.json", "one of a checkpoint's files"),
        ("llama llama --seed -1", "--seed is -1, but"),
        ("llama llama --report a.pdf", "must end in one of"),
        ("llama llama --prompt cat", "--prompt is for pipelines, not language models"),
        ("llama llama --max-kl nan", "--max-kl is nan"),
        ("llama llama --option x", "needs to be KEY=VALUE"),
        ("llama llama -k x", "-k picks cases of a suite"),
        ("absent.toml", "absent.toml: No such file"),
        ("absent.toml llama", "give it alone"),
    ],
)
def test_bad_input_is_refused_before_any_work(run, models, monkeypatch, arguments, cause):
    monkeypatch.chdir(models)
    assert cause in run("gate", *arguments.split()).refusal()


def test_too_little_text(run, models, text):
    text.write_text("Too short.")
    line = run("gate", models / "llama", "--scheme", "int8", "--text", text).refusal()
    assert line.endswith("text.txt has 10 tokens, but one window takes 128")


def test_a_crash_is_no_verdict(run, models, text, monkeypatch):
    monkeypatch.setattr(scoring, "scored_logits", lambda *_: 1 / 0)
    outcome = run("gate", models / "llama", models / "llama", "--text", text)
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.endswith("error: ZeroDivisionError: division by zero\n")


@pytest.fixture
def suite(models, text, tmp_path):
    shutil.copytree(models / "llama", tmp_path / "model")
    (tmp_path / "suite.toml").write_text("""
        [defaults]
        model = "model"
        text = "text.txt"

        [[case]]
        id = "good"
        scheme = "nf4"

        [[case]]
        id = "broken"
        candidate = "./absent"

        [[case]]
        id = "strict"
        scheme = "nf4"
        limit = 0
    """)
    return tmp_path / "suite.toml"


def verdicts(text):
    return [(one["id"], one["passed"], bool(one["error"])) for one in json.loads(text)["cases"]]


def test_a_broken_case_does_not_lose_the_others(run, suite, tmp_path):
    outcome = run("gate", suite, "--json", "--report", tmp_path / "gate.json")
    assert outcome.status == 2
    assert outcome.err.splitlines()[-1].startswith("narrowbit: error: case 'broken': model folder")
    expected = [("good", True, False), ("broken", False, True), ("strict", False, False)]
    assert verdicts(outcome.out) == verdicts((tmp_path / "gate.json").read_bytes()) == expected
    assert verdicts(narrowbit.gate(suite).to_json()) == expected


def test_picking_cases_and_overriding_them(run, suite):
    assert run("gate", suite, "-k", "good").status == 0
    assert run("gate", suite, "-k", "good", "-k", "strict").status == 1
    assert run("gate", suite, "-k", "strict", "--max-kl", "1").status == 0
    assert narrowbit.gate(suite, select="good")


def test_an_interrupted_suite_leaves_what_it_found(run, suite, tmp_path, monkeypatch):
    score, calls = scoring.score, []

    def interrupt_the_second(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(1)
        return score(*arguments)

    monkeypatch.setattr(scoring, "score", interrupt_the_second)
    assert run("gate", suite, "-k", "good", "-k", "strict", "--report", tmp_path / "r.json").status
    found = verdicts((tmp_path / "r.json").read_bytes())
    assert found == [("good", True, False), ("strict", False, True)]


def test_an_unknown_key_stops_the_suite_before_it_starts(run, suite):
    suite.write_text(suite.read_text().replace("limit", "limits"))
    assert "case 'strict': unknown key `limits`" in run("gate", suite, "-k", "good").refusal()


def test_a_closed_pipe_is_no_verdict_and_loses_no_report(run, models, text, tmp_path, monkeypatch):
    def close(report):
        (tmp_path / "b.md").mkdir()  # and one of the files cannot be written either
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr("narrowbit._cli.reports.print_report", close)
    reports = (f"--report={tmp_path / name}" for name in ("a.json", "b.md", "c.json"))
    assert run("gate", models / "llama", models / "llama", "--text", text, *reports).status == 2
    for name in ("a.json", "c.json"):
        assert json.loads((tmp_path / name).read_bytes())["passed"]


def test_the_calibration_text_is_not_scored(run, models, text):
    outcome = run(
        "gate", models / "llama", "--scheme", "int4", "--calibration", text, "--text", text
    )
    assert "shares its text with the one to score" in outcome.refusal()
