import inspect
import re
from pathlib import Path

import pytest

import narrowbit
from narrowbit._cli.gate import gate as command
from narrowbit._quality.options import OPTIONS
from narrowbit._quality.suite import read_suite

EXAMPLE = Path(__file__).parents[3] / "examples" / "suites" / "diffusion-fp8.toml"
CASE = '[[case]]\nid = "a"\nmodel = "org/m"\nscheme = "fp8"\n'


@pytest.fixture
def read(tmp_path):
    def read(content, select=(), **overrides):
        path = tmp_path / "suite.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_suite(path, select, overrides)

    return read


def test_the_example_holds_the_published_cases():
    *images, video = read_suite(EXAMPLE, (), {})
    keys = ("steps", "seeds", "limit")
    assert {case.id: (case.model, *map(case.options.get, keys)) for case in images} == {
        "fp8_z_image": ("Tongyi-MAI/Z-Image-Turbo", 20, [42], 0.10),
        "fp8_flux": ("black-forest-labs/FLUX.1-dev", 10, [42], 0.20),
        "fp8_qwen_image": ("Qwen/Qwen-Image", 20, [142], 0.35),
    }
    assert all(case.options["size"] == (1024, 1024) for case in images)
    assert (video.options["task"], video.options["scheme"]) == ("video", "fp8")
    assert "negative_prompt" in video.options["options"]


def test_python_the_command_and_suites_have_the_same_options():
    in_python = inspect.signature(narrowbit.gate).parameters.keys()
    in_command = {name.removeprefix("no_") for name in inspect.signature(command).parameters}
    assert in_python - OPTIONS.keys() == {"reference", "candidate", "select"}
    assert OPTIONS.keys() - in_python == {"plan"}  # which is given as `scheme`, as to `quantize`
    assert OPTIONS.keys() - in_command == {"tokenizer"}


def test_a_case_wins_over_defaults_and_the_caller_over_both(read):
    defaults = "[defaults]\nsteps = 4\nlimit = 0.1\nnoise_floor = true\noptions = {a = 1, b = 1}\n"
    own = "max_lpips = 0.3\nnoise_floor = false\nsteps = 8\nseeds = 7\noptions = {b = 2}\n"
    [case] = read(defaults + CASE + own, scheme="int8")
    assert case.options == {
        "scheme": "int8",
        "steps": 8,
        "seeds": [7],
        "max_lpips": 0.3,
        "options": {"a": 1, "b": 2},
    }


def test_paths_are_relative_to_the_file(read, tmp_path, monkeypatch):
    (tmp_path / "beside").mkdir()
    (tmp_path / "cwd" / "here").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "cwd")
    [case] = read('[[case]]\nid = "beside"\nmodel = "beside"\ncandidate = "here"\ntext = "t.txt"')
    assert (case.model, case.candidate) == (str(tmp_path / "beside"), str(tmp_path / "here"))
    assert (case.id, case.options["text"]) == ("beside", tmp_path / "t.txt")


def test_selection(read):
    suite = "".join(CASE.replace('"a"', f'"{name}"') for name in ("fp8_flux", "fp8_wan", "nf4"))
    assert [case.id for case in read(suite, ["nf4", "flux"])] == ["fp8_flux", "nf4"]
    assert [case.id for case in read(suite, ["fp8*n"])] == ["fp8_wan"]
    with pytest.raises(ValueError, match="'flax' selects none of the cases fp8_flux, fp8_wan"):
        read(suite, ["nf4", "flax"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CASE + "step = 4", "case 'a': unknown key `step`; did you mean `steps`?"),
        (CASE + "tokenizer = 'x'", "case 'a': unknown key `tokenizer`"),
        (CASE + "steps = '4'", "case 'a': `steps` is '4', but needs to be a whole number"),
        (CASE + "steps = 4.0", "`steps` is 4.0"),
        (CASE + "steps = true", "`steps` is True"),
        (CASE + "seeds = [1, -1]", "`seeds` is [1, -1]"),
        (CASE + "prompts = []", "`prompts` is []"),
        (CASE + "size = 1024", "`size` is 1024"),
        (CASE + "limit = nan", "`limit` is nan"),
        (CASE + "limit = inf", "`limit` is inf"),
        (CASE + "limit = 1\nmax_kl = 1", "give `limit` or `max_kl`"),
        (CASE + "device = 'gpu'", "`device` is 'gpu'"),
        (CASE + "dtype = ['bf16']", "`dtype` is ['bf16']"),
        (CASE + "options = 'x'", "`options` is 'x'"),
        (CASE + "noise_floor = 0", "`noise_floor` is 0"),
        (CASE + "text = 5", "`text` is 5"),
        (CASE + "task = 'text'\nsteps = 4", "case 'a': `steps` is for pipelines, not language"),
        (CASE + "max_kl = 1\nsteps = 4", "case 'a': `steps` is for pipelines, not language"),
        (CASE + "candidate = 'b'", "case 'a': give a candidate or `scheme`, not both"),
        (CASE.replace("fp8", "fp7"), "`scheme` is 'fp7'"),
        (CASE + CASE, "case 'a': an earlier case has the same `id`"),
        (CASE + "[[case]]\nmodel = 'm'", "case 2: `id` is missing"),
        (CASE + "[[case]]\nid = 'b'", "case 'b': `model` is missing"),
        ("[defaults]\nid = 'a'\n" + CASE, "[defaults]: unknown key `id`"),
        ("defaults = 3\n" + CASE, "`defaults` must be one table"),
        ("version = 2\n" + CASE, "`version` is 2"),
        (CASE.replace("[case]", "[cases]"), "unknown key `cases`; did you mean `case`?"),
        (CASE.replace("[case]", "case"), "each headed [[case]]"),
        (CASE + "steps =", "is not valid TOML"),
        ((CASE + "prompts = 'café'").encode("cp1252"), "legacy code page"),
    ],
)
def test_a_fault_is_named_with_its_place(read, content, cause):
    with pytest.raises(ValueError, match=rf"suite\.toml.*{re.escape(cause)}"):
        read(content)


def test_prompts_in_either_form_replace_the_earlier_ones(read):
    content = '[defaults]\nprompt_file = "all.txt"\n' + CASE + 'prompts = ["own"]\n'
    assert read(content)[0].options == {"scheme": "fp8", "prompts": ["own"]}
    [case] = read(content, prompt_file="mine.txt")
    assert case.options == {"scheme": "fp8", "prompt_file": "mine.txt"}
