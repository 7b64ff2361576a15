"""Each kind of file that people write, with a clean sample and the call that reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from narrowbit import Plan
from narrowbit._quality.comparison import prompts_in
from narrowbit._quality.language.text import named_text
from narrowbit._quality.suite import read_suite
from narrowbit._quality.visual.quantization import calibration_calls
from narrowbit._quantize.calibration_data import file_text

SAMPLES = Path(__file__).with_name("samples")
TEXT = "First line\n\nCafé “quoted” costs 5 €\n"
PROMPTS = ["First line", "Café “quoted” costs 5 €"]


@dataclass(frozen=True)
class Reader:
    name: str
    text: str
    read: Callable
    max_mebibytes: int = 32

    def result(self, folder, data):
        (folder / self.name).write_bytes(data)
        return self.read(folder / self.name)


def sample(name):
    return (SAMPLES / name).read_text(encoding="utf-8")


def _calls(file):
    return calibration_calls(str(file))


READERS = {
    "calibration text": Reader("book.txt", TEXT, file_text),
    "text to score": Reader("book.txt", TEXT, lambda file: named_text(file)[1]),
    "prompts": Reader("prompts.txt", TEXT, prompts_in),
    "calibration prompts": Reader("prompts.txt", TEXT, _calls),
    "calls": Reader("calls.jsonl", sample("calibration-1.jsonl"), _calls),
    "plan": Reader("plan.json", sample("plan-1.json"), Plan.load, 4),
    "suite": Reader("suite.toml", sample("suite-1.toml"), lambda file: read_suite(file, (), {}), 4),
}
