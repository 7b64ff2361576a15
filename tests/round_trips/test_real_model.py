"""SmolLM2-135M-Instruct in bf16, both ways. Add -s to see the figures."""

import functools
import shutil
from pydoc_data.topics import topics

import pytest
import transformers

import narrowbit
from exchange import assert_same_weights, run_producer, their_results
from measures import evaluate
from variants import CHANNEL, INT8, TOKEN, group, preset, specs, template

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512
THEIRS = {
    "quark": {
        "int8 per tensor": template("int8"),
        "int8 per token": specs(INT8 | CHANNEL, INT8 | TOKEN),
        "fp8": template("fp8"),
        "uint4": template("uint4_wo_64"),
    },
    "llmcompressor": {
        "W8A8": preset("W8A8"),
        "FP8_DYNAMIC": preset("FP8_DYNAMIC"),
        "W4A16": group({"num_bits": 4, "group_size": 64}),
    },
    "bitsandbytes": {
        "nf4": {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": "bfloat16",
        }
    },
}
OURS = {
    "quark": ("quark", ["int8", "fp8", "int4"]),
    "llmcompressor": ("compressed-tensors", ["int8", "int4"]),
    "bitsandbytes": ("bitsandbytes", ["nf4"]),
}
# Its inputs are so coarse that one code which rounds the other way changes all later ones. That
# moves a window's perplexity by about 4.5%, in either program, and the mean of 8 by 1.6%.
LIMITS = {"theirs/int8 per tensor": 0.05}
CHECKPOINTS = [
    (package, folder)
    for package in THEIRS
    for folder in (
        *(f"theirs/{name}" for name in THEIRS[package]),
        *(f"ours/our {scheme}" for scheme in OURS[package][1]),
    )
]


@pytest.fixture(scope="module")
def windows():
    """Python's reference manual comes with the interpreter, so no data set is needed."""
    text = "\n".join(topics[name] for name in ("types", "execmodel", "compound"))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    return ids[0, : 12 * WINDOW].view(12, WINDOW).split([8, 4])


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory, windows):
    folders = tmp_path_factory.mktemp("smollm2")

    @functools.cache
    def root_of(package):
        root, (format, schemes) = folders / package, OURS[package]
        for scheme in schemes:
            model = narrowbit.load(MODEL, quantization_config=narrowbit.NarrowbitConfig(scheme))
            narrowbit.save(model, root / "ours" / f"our {scheme}", format=format)
        recipes = {name: {"source": MODEL, **own} for name, own in THEIRS[package].items()}
        run_producer(package, root, recipes, *windows)
        return root

    yield root_of
    shutil.rmtree(folders)


@pytest.mark.parametrize(("package", "name"), CHECKPOINTS)
def test_same_weights_and_perplexity_within_a_percent(exchanged, windows, package, name):
    folder = exchanged(package) / name
    model, theirs = narrowbit.load(folder), their_results(folder)
    # compressed-tensors rounds our fp32 scales to the model's dtype as it loads them.
    rounds_scales = (package, name) == ("llmcompressor", "ours/our int8")
    assert_same_weights(model, theirs["weights"], rtol=2**-6 if rounds_scales else 0)
    here, there = evaluate(model, windows[0])["perplexity"], theirs["perplexity"]
    print(f"\n{package}, {name}: {here:.3f} here, {there:.3f} there ({here / there - 1:+.2%})")
    assert here == pytest.approx(there, rel=LIMITS.get(name, 0.01))
