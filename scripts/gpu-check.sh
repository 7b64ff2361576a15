#!/usr/bin/env bash
# Runs the tests, compute-sanitizer and the benchmarks on a GPU host that has no network, from a
# wheel built elsewhere.
#
#   scripts/gpu-check.sh WHEEL [RESULTS_FOLDER] [all|tests|sanitizers|bench]
#
# The host needs narrowbit's dependencies, pytest 8.2 or newer and pytest-timeout. It runs JOBS
# sanitizers at once, and with pytest-xdist as many tests.
# NARROWBIT_EMBEDDING_MODEL, a folder holding all-MiniLM-L6-v2, adds the test on a trained model.
set -euo pipefail

part=${3:-all}
if [[ ! -f ${1:-} || ! $part =~ ^(all|tests|sanitizers|bench)$ ]]; then
  echo "usage: $0 WHEEL [RESULTS_FOLDER] [all|tests|sanitizers|bench]" >&2
  exit 2
fi
python=${PYTHON:-python3}
results=$(realpath -m "${2:-build/gpu-results}")
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
mkdir -p "$results"

"$python" -m pip install --quiet --no-index --no-deps --target "$site" "$1"
export PYTHONPATH=$site PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
cd "$(dirname "$0")/.."

# Without a GPU every CUDA test would skip, and the run would pass.
"$python" -c '
from narrowbit._library import native
info = native.cuda_info()
raise SystemExit(None if info["devices"] else "no usable GPU: " + info["problem"])'

jobs=${JOBS:-$((($(nproc) + 1) / 2))}
pytest=("$python" -m pytest -q --timeout 300 -p no:cacheprovider)

if [[ $part =~ all|tests ]]; then
  options=(-m 'not hub')
  if [[ -n ${NARROWBIT_EMBEDDING_MODEL:-} ]]; then options=(-k 'not hub or embedding'); fi
  if "$python" -c 'import xdist' 2>/dev/null; then options+=(-n "$jobs" --dist worksteal); fi
  OMP_NUM_THREADS=2 "${pytest[@]}" "${options[@]}" 2>&1 | tee "$results/tests.log"
fi

# Each share of the tests has a sanitizer of its own, since one that serves all is far slower.
sanitize() {
  local tool=$1 share failed=0 running=()
  local options=(--tool "$tool" --error-exitcode 1 --show-backtrace no)
  # initcheck has to see what PyTorch's kernels write.
  if [[ $tool != initcheck ]]; then options+=(--kernel-name kns=narrowbit); fi
  for share in "$site"/share-??; do
    # PyTorch's cache would hide where one tensor ends and the next begins.
    OMP_NUM_THREADS=2 PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
      compute-sanitizer "${options[@]}" "${pytest[@]}" "@$share" >"$share.log" 2>&1 &
    running+=($!)
  done
  for share in "${running[@]}"; do wait "$share" || failed=1; done
  cat "$site"/share-??.log | tee "$results/$tool.log"
  return $failed
}

if [[ $part =~ all|sanitizers ]]; then
  "${pytest[@]}" --collect-only tests/python/ops/test_{properties,long_products}.py \
    -k 'cuda and (test_random_calls and ops. or test_long_products)' | grep :: |
    split --number="r/$jobs" --elide-empty-files - "$site/share-"
  for tool in racecheck initcheck memcheck; do sanitize "$tool"; done
fi

if [[ $part =~ all|bench ]]; then
  bench() { "$python" -m narrowbit bench "$@"; }
  {
    bench linear --scheme int8 fp8 fp8-block int8-weight
    bench 4bit
    bench attention
    bench moe
    bench llama
    if "$python" -c 'import diffusers' 2>/dev/null; then bench flux; fi
    bench smoothquant -m 1 8 16 32 48 64 128 256 1024 8192 16384
  } | tee "$results/benchmarks.md"
fi
