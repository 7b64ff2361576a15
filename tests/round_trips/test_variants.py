"""Every variant on a tiny Llama, made by its real package, and ours in those packages."""

import contextlib
import functools

import pytest
import torch

import narrowbit
from checkpoint.support import assert_same_tensors, quantize_layers, schemes
from exchange import assert_same_weights, run_producer, their_results
from measures import evaluate
from narrowbit._nn import SCHEMES
from tiny_models import relative_error, tiny_model, tiny_tokenizer, token_ids
from variants import VARIANTS

SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
IDS = token_ids(1)
FORMATS = {"quark": "quark", "llmcompressor": "compressed-tensors"}
OURS = [*(name for name, scheme in SCHEMES.items() if scheme.packing in (None, "int4")), "mixed"]
MIXED = {"model.layers.0.mlp.down_proj": "int8-weight", "model.layers.0.self_attn.o_proj": "int4"}
THEIRS = [(package, name) for package, variants in VARIANTS.items() for name in variants]


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    """From a package's name to its folder, which is filled on first use."""
    source = tmp_path_factory.mktemp("float")
    tiny_model(**SIZES).save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)

    @functools.cache
    def root_of(package):
        root = tmp_path_factory.mktemp(package)
        for name in OURS if package in FORMATS else ():
            scheme = ("int8", MIXED) if name == "mixed" else (name,)
            model = quantize_layers(tiny_model(**SIZES), *scheme)
            narrowbit.save(model, root / "ours" / f"our {name}", format=FORMATS[package])
        recipes = {name: {"source": str(source), **v[0]} for name, v in VARIANTS[package].items()}
        run_producer(package, root, recipes, IDS, token_ids(4))
        return root

    return root_of


def tolerance(model):
    used = set(schemes(model).values())
    if any(own.dtype == torch.int8 and own.activations in ("token", "tensor") for own in used):
        return 0.05  # their dynamic scales differ from ours, so each input rounds anew
    if any(own.activations != "float" for own in used):
        return 0.01  # a last-bit difference can move an input to the next code
    return {torch.float32: 1e-5, torch.float16: 0.005, torch.bfloat16: 0.02}[model.dtype]


@pytest.mark.parametrize(("package", "name"), THEIRS)
def test_theirs_loads_here_and_is_saved_as_it_came(exchanged, package, name, tmp_path):
    folder = exchanged(package) / "theirs" / name
    theirs, (_, scheme, *unapplied) = their_results(folder), VARIANTS[package][name]
    with pytest.warns(UserWarning, match=unapplied[0]) if unapplied else contextlib.nullcontext():
        model = narrowbit.load(folder)
    assert model.model.layers[0].mlp.up_proj.scheme.name == scheme
    # Two scales may be multiplied in either order, which can move the last bit.
    has_two_scales = name == "int4_fp8" or scheme == "nvfp4"
    rtol = 2 * torch.finfo(model.dtype).eps if has_two_scales else 0
    assert_same_weights(model, theirs["weights"], rtol)
    error = relative_error(evaluate(model, IDS)["logits"], theirs["logits"])
    print(f"{package}, {name}: logits differ by {error:.1e}")
    rounds_alike = not unapplied and package != "transformers"
    assert error < (tolerance(model) if rounds_alike else 0.3)
    model.save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, folder)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("package", FORMATS)
def test_ours_loads_there(exchanged, package, name):
    folder = exchanged(package) / "ours" / f"our {name}"
    model, theirs = narrowbit.load(folder), their_results(folder)
    assert_same_weights(model, theirs["weights"])
    assert relative_error(evaluate(model, IDS)["logits"], theirs["logits"]) < tolerance(model)
