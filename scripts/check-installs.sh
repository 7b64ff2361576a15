#!/usr/bin/env bash
# Installs the last commit as a user would, outside the checkout, and runs the main job each time:
# from a wheel, an sdist and a git URL. The one wheel also meets the oldest dependencies that
# pyproject.toml allows, on another Python. Then the C++ example is built on the installed library.
#
#   scripts/check-installs.sh cpu|cuda OLDEST_PYTHON NEWEST_PYTHON
#
# `cpu` takes nvcc off PATH, and `cuda` needs it there. It needs uv, CMake and the network, but no GPU.
set -euo pipefail

fail() {
  echo "check-installs: $*" >&2
  exit 1
}

if (($# != 3)) || [[ ! $1 =~ ^(cpu|cuda)$ ]]; then
  echo "usage: $0 cpu|cuda OLDEST_PYTHON NEWEST_PYTHON" >&2
  exit 2
fi
oldest_python=$(command -v "$2") || fail "there is no Python called '$2'"
newest_python=$(command -v "$3") || fail "there is no Python called '$3'"
[[ $("$oldest_python" -V) != "$("$newest_python" -V)" ]] || fail "name two versions of Python"

if [[ $1 == cuda ]]; then
  command -v nvcc >/dev/null || fail "nvcc is not on PATH"
  kernels='with CPU and CUDA [0-9.]* kernels'
else
  PATH=$(IFS=:; for folder in $PATH; do [[ -e $folder/nvcc ]] || echo "$folder"; done | paste -sd:)
  command -v c++ >/dev/null || fail "nvcc shares its folder with the C++ compiler, so it cannot be hidden"
  unset CUDACXX CUDA_PATH
  kernels='with CPU kernels'
fi
unset NARROWBIT_CUDA PYTHONPATH PYTHONDONTWRITEBYTECODE

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$(git -C "$(dirname "$0")" rev-parse --show-toplevel)" "$work/source"
cd "$work"

step() { echo "== $* (at $SECONDS s)"; }

# environment NAME PYTHON RESOLUTION: holds the dependencies alone, which uv installs in seconds.
environment() {
  uv venv --quiet --seed --python "$2" "$1"
  uv pip install --quiet --python "$1" --resolution "$3" --requirement source/pyproject.toml
}

# main_job ENVIRONMENT REQUIREMENT
main_job() {
  local bin=$work/$1/bin
  step "installing $2 beside the $1 dependencies"
  "$bin/pip" install --quiet --no-cache-dir "$2"
  "$bin/narrowbit" doctor | tee doctor.txt
  grep --quiet "$kernels" doctor.txt || fail "the core was not built $kernels"
  "$bin/narrowbit" --help >/dev/null
  "$bin/narrowbit" quantize float --scheme int8 --output int8 --force
  "$bin/narrowbit" generate int8 "Once upon a time" --max-new-tokens 8
  "$bin/narrowbit" gate float int8 --window 64 --max-tokens 512 --report report.html
  "$bin/pip" uninstall --quiet --yes narrowbit
}

step "installing the dependencies"
environment oldest "$oldest_python" lowest-direct
environment newest "$newest_python" highest
PYTHONPATH=source/tests/python oldest/bin/python -c '
from tiny_models import tiny_model, tiny_tokenizer
tiny_model().save_pretrained("float")
tiny_tokenizer().save_pretrained("float")'

step "building the sdist and the wheel"
uv build --quiet --python "$oldest_python" --sdist --wheel --out-dir dist source
wheel=$(echo dist/*.whl) sdist=$(echo dist/*.tar.gz)
du --bytes "$wheel" "$sdist"
(($(stat --format=%s "$wheel") < 15000000)) || fail "the wheel is 15 MB or more"
left_out=$(comm -23 <(git -C source ls-files | sort) <(tar -tf "$sdist" | cut -d/ -f2- | sort))
[[ -z $left_out ]] || fail "the sdist lacks $left_out"

main_job oldest "$wheel"
main_job newest "$wheel"
main_job newest "$sdist"
main_job newest "git+file://$work/source"

step "building the C++ example"
cmake -S source -B library
cmake --build library --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
cmake --install library --prefix prefix >/dev/null
mv source/examples/cpp example
rm -rf source library # so that only the installed files can serve
cmake -S example -B example/build -DCMAKE_PREFIX_PATH="$work/prefix"
cmake --build example/build
example/build/linear_layer
step "every install works"
