"""Quantized tiny models, and ways to look at and to damage their folders."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import narrowbit
from narrowbit._nn import QuantizedLinear, get_scheme
from narrowbit._selection.layers import select_layers
from tiny_models import tiny_model, token_ids

UP = "model.layers.1.mlp.up_proj"


def quantized(architecture="llama", scheme="int8", **options):
    return quantize_layers(tiny_model(architecture, **options), scheme)


def quantize_layers(model, scheme, exceptions=None):
    """Swaps layers directly, so that static and mixed schemes need no calibration."""
    layers = select_layers(model, get_scheme(scheme), None).layers
    for index, (path, layer) in enumerate(layers.items()):
        own = get_scheme((exceptions or {}).get(path, scheme))
        scale = (4 + index / 7) / own.max_code if own.activations == "static" else None
        model.set_submodule(path, QuantizedLinear.from_float(layer, own, input_scale=scale))
    return model


def saved(model, folder):
    narrowbit.save(model, folder)
    return folder


def run_peer(root, recipes, ids, module="peer"):
    """Returns what the real packages make of the checkpoints in `root`; see peer.py."""
    (root / "recipes.json").write_text(json.dumps(recipes, default=str))
    torch.save(ids, root / "ids.pt")
    command = [sys.executable, "-m", f"checkpoint.{module}", root]
    peer = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert peer.returncode == 0, peer.stderr
    return torch.load(root / "results.pt")


def output(model, device="cpu"):
    ids = token_ids(device=device)
    extra = {"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, **extra)[0]


def schemes(model):
    modules = model.named_modules()
    return {path: layer.scheme for path, layer in modules if isinstance(layer, QuantizedLinear)}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def block(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@contextlib.contextmanager
def edited_json(file):
    content = json.loads(file.read_text())
    yield content
    file.write_text(json.dumps(content))


@contextlib.contextmanager
def edited_tensors(folder):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    yield tensors
    save_file(tensors, file, metadata={"format": "pt"})


def assert_same_tensors(folder, other):
    first, second = (load_file(own / "model.safetensors") for own in (folder, other))
    assert first.keys() == second.keys()
    for name, tensor in first.items():
        assert (tensor.dtype, tensor.shape) == (second[name].dtype, second[name].shape), name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (tensor, second[name]))), name
