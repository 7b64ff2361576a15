from dataclasses import dataclass

import pytest
import torch

from narrowbit._cli import main
from tiny_models import tiny_model, tiny_tokenizer


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refusal(self):
        """The one line of a command that refused its input."""
        assert (self.status, self.out) == (2, "")
        [line] = self.err.splitlines()
        assert line.startswith("narrowbit: error: ")
        return line


@pytest.fixture
def run(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of float checkpoints, which tests must not change."""
    root = tmp_path_factory.mktemp("float modèls")
    for architecture in ("llama", "gpt2", "bert"):
        tiny_model(architecture).save_pretrained(root / architecture)
        tiny_tokenizer().save_pretrained(root / architecture)
    tiny_model("t5", decoder_start_token_id=0).save_pretrained(root / "t5")
    tiny_tokenizer().save_pretrained(root / "t5")
    tiny_model().save_pretrained(root / "no tokenizer")

    chat = tiny_model(dtype=torch.bfloat16)
    chat.generation_config.update(do_sample=True, temperature=5.0)
    chat.save_pretrained(root / "chat")
    tokenizer = tiny_tokenizer(add_bos=True)
    tokenizer.chat_template = "<s>Q: {{ messages[0].content }}{{ ' A:' if add_generation_prompt }}"
    tokenizer.save_pretrained(root / "chat")
    return root
