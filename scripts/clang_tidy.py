"""Runs clang-tidy on every .cpp file, with the flags of the first build that compiles it."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NVCC = shutil.which("nvcc")
# For a file in no build, such as the example, a benchmark, or CUDA host code in a CPU-only build.
PLAIN_FLAGS = ["--", "-std=c++20", "-Iinclude", "-Isrc"]
if NVCC:
    PLAIN_FLAGS.append(f"-isystem{Path(NVCC).resolve().parents[1] / 'include'}")


def flags_by_file(builds: list[Path]) -> dict[Path, list[str]]:
    flags: dict[Path, list[str]] = {}
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text(encoding="utf-8")):
            flags.setdefault(Path(entry["directory"], entry["file"]).resolve(), [f"-p={build}"])
    return flags


def check(file: Path, flags: list[str]) -> str:
    # The builds use GCC, some of whose warning options clang lacks.
    command = ["clang-tidy", "--quiet", "--extra-arg=-Wno-unknown-warning-option", str(file)]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return "clean"
    if not NVCC and re.search(r"'cuda\w*\.h' file not found", result.stdout):
        return "skipped for lack of the CUDA toolkit"
    print(f"{file}:\n{result.stdout}{result.stderr}", flush=True)
    return "with findings"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--builds", type=Path, nargs="+", required=True)
    parser.add_argument("paths", type=Path, nargs="+", help="files, or folders to search")
    arguments = parser.parse_args()
    flags = flags_by_file(arguments.builds)
    files = [
        file.resolve()
        for path in arguments.paths
        for file in (sorted(path.rglob("*.cpp")) if path.is_dir() else [path])
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        counts = Counter(pool.map(lambda file: check(file, flags.get(file, PLAIN_FLAGS)), files))
    print("clang-tidy:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return 1 if counts["with findings"] or not counts["clean"] else 0


if __name__ == "__main__":
    sys.exit(main())
