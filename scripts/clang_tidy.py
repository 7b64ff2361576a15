"""Runs clang-tidy on every .cpp file, with the flags of the first build that compiles it."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# For a file in no build, such as the example or CUDA host code on a machine without nvcc.
PLAIN_FLAGS = ["--", "-std=c++20", "-Iinclude", "-Isrc"]


def flags_by_file(builds: list[Path]) -> dict[Path, list[str]]:
    flags: dict[Path, list[str]] = {}
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text(encoding="utf-8")):
            flags.setdefault(Path(entry["directory"], entry["file"]).resolve(), [f"-p={build}"])
    return flags


def is_clean(file: Path, flags: list[str]) -> bool:
    # The builds use GCC, some of whose warning options clang lacks.
    command = ["clang-tidy", "--quiet", "--extra-arg=-Wno-unknown-warning-option", str(file)]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"{file}:\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode == 0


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
        clean = list(pool.map(lambda file: is_clean(file, flags.get(file, PLAIN_FLAGS)), files))
    print(f"clang-tidy: {sum(clean)} of {len(files)} files are clean")
    return 0 if files and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
