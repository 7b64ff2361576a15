import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import narrowbit
from tiny_models import tiny_model, tiny_tokenizer

EXAMPLE = Path(__file__).parents[3] / "examples" / "python" / "finetune.py"
TEXT = "Four bits a weight leave room for an adapter. "


def test_the_example_trains_an_adapter_that_loads(tmp_path, monkeypatch, capsys):
    peft = pytest.importorskip("peft", reason="needs the peft package")
    folder, text, adapter = tmp_path / "model", tmp_path / "text.txt", tmp_path / "adapter"
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    text.write_text(TEXT * 8)
    options = ["--steps", "12", "--tokens", "32", "--learning-rate", "0.01"]
    monkeypatch.setattr(sys, "argv", [*map(str, (EXAMPLE, folder, text, adapter)), *options])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert len(re.findall(r"step \d+: loss", capsys.readouterr().out)) == 12

    ids = tiny_tokenizer()(TEXT, return_tensors="pt")["input_ids"]
    model = narrowbit.quantize(narrowbit.load(folder), "nf4")
    before = model(input_ids=ids, labels=ids).loss
    model = peft.PeftModel.from_pretrained(model, adapter)
    assert model(input_ids=ids, labels=ids).loss < before - 0.3


def test_narrowbit_works_without_peft():
    program = (
        "import sys; sys.modules['peft'] = None\n"
        "import torch, narrowbit\n"
        "model = narrowbit.quantize(torch.nn.Sequential(torch.nn.Linear(64, 8)), 'nf4')\n"
        "model.base_layer = model[0]\n"
        "print(model[0](torch.ones(64)).shape)"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "torch.Size([8])\n", run.stderr
