"""Converts the models in a folder, notes the peak memory of each, and is killed during one more."""

import json
import os
import re
import signal
import sys
from pathlib import Path

from narrowbit._checkpoint.streaming import shards
from narrowbit._cli import main
from narrowbit._heap import release_freed_memory


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def convert(source, target):
    options = ["--scheme", "int8-weight", "--device", "cpu"]
    assert main(["quantize", str(source), "-o", str(target), *options]) == 0


def peak(source):
    """Above what the process held before."""
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    convert(source, source.with_name(f"{source.name} in int8"))
    return resident("VmHWM") - before


def save_and_die(*arguments, save_file=shards.save_file, **options):
    save_file(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    convert(root / "source", root / "warm-up")  # imports what the first conversion needs
    peaks = [peak(root / name) for name in ("source", "ten times larger")]
    (root / "peaks.json").write_text(json.dumps(peaks))
    shards.save_file = save_and_die
    convert(root / "source", root / "out")
