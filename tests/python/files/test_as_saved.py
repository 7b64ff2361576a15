"""Files as people save them give the clean file's result, or an error with the file and cause."""

import codecs
import gzip
import json
import re
import unicodedata

import pytest
import torch

import narrowbit
from checkpoint.support import edited_json, output
from files.readers import PROMPTS, READERS, TEXT
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.models import load_tokenizer
from narrowbit._cli import main
from tiny_models import tiny_model, tiny_tokenizer

SAME_TEXT = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr cr lf": lambda text: text.replace("\n", "\r\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "joined": lambda text: text.replace("\n", "\n\ufeff", 1).encode("utf-8-sig"),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}
OTHER_SPACING = {
    "no last line end": str.rstrip,
    "trailing spaces": lambda text: text.replace("\n", " \t\n") + "\n\n",
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
}
UNREADABLE = {
    r"not valid UTF-8 at line \d+ \(byte 0x..\).*legacy code page": lambda t: t.encode("cp1252"),
    "UTF-16 or UTF-32 without a byte-order mark": lambda text: text.encode("utf-16-le"),
    "UTF-32 without a byte-order mark": lambda text: text.encode("utf-32-be"),
    "not valid UTF-16.*cut short": lambda text: text.encode("utf-16")[:-1],
    "not valid UTF-8.*cut short": lambda text: text.encode() + "€".encode()[:2],
    "a binary file": lambda text: gzip.compress(text.encode(), mtime=0),
    "a binary file;": lambda text: b"%PDF-1.7\n",
    "rich text": lambda text: rb"{\rtf1\ansi " + text.encode(),
    "Git LFS pointer": lambda text: b"version https://git-lfs.github.com/spec/v1\n",
    "holds no text": lambda text: " \r\n".encode("utf-8-sig"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Mes modèles (2) [ü]").mkdir()
    return tmp_path / "Mes modèles (2) [ü]"


def test_the_clean_files(folder):
    results = {kind: own.result(folder, own.text.encode()) for kind, own in READERS.items()}
    assert results["calibration text"] == results["text to score"] == TEXT
    assert results["prompts"] == results["calibration prompts"] == PROMPTS


@pytest.mark.parametrize("kind", READERS)
def test_encodings_and_line_ends(kind, folder):
    reader = READERS[kind]
    clean = reader.result(folder, reader.text.encode())
    for name, saved in SAME_TEXT.items():
        assert reader.result(folder, saved(reader.text)) == clean, name


@pytest.mark.parametrize("kind", [kind for kind in READERS if kind != "text to score"])
def test_spacing(kind, folder):
    reader = READERS[kind]
    clean = reader.result(folder, reader.text.encode())
    for name, spaced in OTHER_SPACING.items():
        if (kind, name) != ("calibration text", "blank lines"):  # which are part of a text
            assert reader.result(folder, spaced(reader.text).encode()) == clean, name


def test_accents_are_composed_except_in_a_text_to_score(folder):
    apart = unicodedata.normalize("NFD", TEXT)
    assert READERS["calibration text"].result(folder, apart.encode()) == TEXT
    assert READERS["prompts"].result(folder, apart.encode()) == PROMPTS
    assert READERS["text to score"].result(folder, apart.encode()) == apart


@pytest.mark.parametrize("kind", READERS)
def test_what_cannot_be_read(kind, folder):
    reader = READERS[kind]
    for cause, saved in UNREADABLE.items():
        with pytest.raises(ValueError, match=f"{re.escape(str(folder / reader.name))} .*{cause}"):
            reader.result(folder, saved(reader.text))


@pytest.mark.parametrize("kind", ["prompts", "calibration prompts"])
@pytest.mark.parametrize("name", ["prompts.json", "PROMPTS.CSV"])
def test_a_table_or_a_list_is_not_taken_for_prompts(kind, name, folder):
    (folder / name).write_text('["a fox",\n"a tree"]')
    with pytest.raises(ValueError, match=f"{name} is a .* a prompt on each line"):
        READERS[kind].read(folder / name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"prompt": "a", "prompt": "b"}', "line 1: key 'prompt' comes twice"),
        ('\n{"guidance_scale": NaN}', "line 2: `guidance_scale` is nan"),
        ("{“prompt”: 1}", "line 1 is not valid JSON: .*column 2, at '“prompt"),
        ('"a fox"', "line 1 must be a JSON object"),
        ("null", "line 1 must be a JSON object"),
        ('{"version": 1, "prompt": "a"}', "line 1: version needs a line of its own"),
        ('{"version": 1}', "holds no call"),
    ],
)
def test_faulty_calls(text, cause, folder):
    with pytest.raises(ValueError, match=rf"calls\.jsonl,? {cause}"):
        READERS["calls"].result(folder, text.encode())


@pytest.fixture
def checkpoint(folder):
    tiny_model().save_pretrained(folder, max_shard_size="200kB")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "Q: {{ messages[0].content }}\nA:"
    tokenizer.save_pretrained(folder)
    return folder


MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


def opened(folder):
    tokenizer = load_tokenizer(Source(folder))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "é"}], tokenize=False)
    return output(narrowbit.load(folder)), prompt


def test_a_models_files_with_windows_line_ends(checkpoint):
    for file in (checkpoint / name for name in MODEL_FILES):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    logits, prompt = opened(checkpoint)
    assert torch.equal(logits, output(tiny_model()))
    assert prompt == "Q: é\nA:"


@pytest.mark.parametrize("name", MODEL_FILES)
def test_a_models_files_in_another_encoding(name, checkpoint):
    """Other packages read them too, and would fail or take the mark for text."""
    file = checkpoint / name
    text = file.read_text(encoding="utf-8")
    for cause, data in {
        "starts with a byte-order mark": text.encode("utf-8-sig"),
        "is UTF-16": text.encode("utf-16"),
        "is not valid UTF-8 .* legacy code page": text.encode().replace(b"e", b"\xe9", 1),
    }.items():
        file.write_bytes(data)
        with pytest.raises(ValueError, match=f"{re.escape(str(file))} {cause}"):
            opened(checkpoint)


def test_files_that_no_loader_reads_are_left_alone(checkpoint):
    (checkpoint / "._chat_template.jinja").write_bytes(b"\0\x05\x16\x07")  # as macOS adds
    (checkpoint / "draft.jinja").write_text("é", encoding="utf-16")
    assert opened(checkpoint)[1] == "Q: é\nA:"


def test_a_key_that_comes_twice_in_a_config_is_a_warning(checkpoint):
    file = checkpoint / "config.json"
    file.write_text(file.read_text().replace("{", '{"rms_norm_eps": 0.5,', 1))
    with pytest.warns(UserWarning, match=r"config\.json: key 'rms_norm_eps' comes twice.* last"):
        assert torch.equal(output(narrowbit.load(checkpoint)), output(tiny_model()))


def test_nan_in_a_config_is_a_warning(checkpoint):
    with edited_json(checkpoint / "config.json") as config:
        config["rms_norm_eps"] = float("nan")
    with pytest.warns(UserWarning, match=r"config\.json: `rms_norm_eps` is nan"):
        narrowbit.load(checkpoint)


def test_a_rotary_base_of_zero_is_a_warning(checkpoint):
    with edited_json(checkpoint / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = 0
    with pytest.warns(UserWarning, match=r"config\.json: rope_theta is 0"):
        narrowbit.load(checkpoint)


@pytest.mark.parametrize("name", ["model_index.json", "scheduler/scheduler_config.json"])
def test_a_pipelines_files_with_a_mark(name, folder):
    pytest.importorskip("diffusers", reason="needs the diffusion extra")
    from tiny_pipelines import tiny_pipeline

    tiny_pipeline("flux").save_pretrained(folder)
    (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes())
    with pytest.raises(ValueError, match=f"{name} starts with a byte-order mark"):
        narrowbit.load(folder)


def test_the_commands_take_spaces_and_accents_in_every_path(checkpoint, tmp_path):
    book, plan, out = (tmp_path / name for name in ("mon été.txt", "plan à.json", "sortie ü"))
    book.write_text(TEXT * 8, encoding="utf-16")
    rules = [{"pattern": "*", "scheme": "int8"}]
    content = {"version": 1, "rules": rules, "calibration": {"source": book.name}}
    plan.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8-sig")
    assert main(["quantize", str(checkpoint), "--plan", str(plan), "-o", str(out)]) == 0
    assert narrowbit.Plan.load(out).calibration.source == str(book)

    suite, report = tmp_path / "série 1.toml", tmp_path / "rapport é.json"
    case = f"model = '{checkpoint.name}'\ncandidate = '{out.name}'\ntext = '{book.name}'"
    suite.write_text(f"[[case]]\nid = 'été'\nwindow = 64\n{case}", encoding="utf-16")
    assert main(["gate", str(suite), "--report", str(report)]) == 0
    [case] = json.loads(report.read_bytes())["cases"]
    assert (case["id"], case["candidate"]) == ("été", str(out))
