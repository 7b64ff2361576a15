"""Tiny models and files under the names that the manual uses, so that its code runs as written."""

import functools
import importlib.util
import random
import re

import numpy as np
import pytest

from lpips_backbones import random_backbone
from narrowbit._bench import timing
from narrowbit._calibration.sampling import sample_text
from narrowbit._quality.language.material import Material
from tiny_models import tiny_model, tiny_tokenizer

_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog.", "Why", "not?\n")
_TEXT_FILE = re.compile(r"(?<!> )(?<![\w/.-])[\w-]+\.txt")  # unless the block writes it


class StandIns:
    def __init__(self, store):
        self._store = store  # of what is made once for all pages

    def provide(self, code, folder, monkeypatch):
        """Puts whatever `code` names into `folder`, where a path wins over an id on the hub."""
        for name in _TEXT_FILE.findall(code):
            if not (folder / name).exists():
                (folder / name).write_text(_prose(name))
        for name, make in _MAKERS.items():
            if name in code and not (folder / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).symlink_to(self._made(name, make))
        if any(name in code for name in _PIPELINES):
            _shrink_calls(monkeypatch)
        if importlib.util.find_spec("torchvision"):
            backbone = self._made("backbone", random_backbone)
            monkeypatch.setenv("NARROWBIT_LPIPS_WEIGHTS", str(backbone))

    def _made(self, name, make):
        path = self._store / name
        if not path.exists():
            make(path)
        return path


def shrink_defaults(monkeypatch):
    """Scores, samples and times less than a real model deserves."""
    monkeypatch.setitem(Material.__init__.__kwdefaults__, "max_tokens", 128)
    monkeypatch.setitem(sample_text.__kwdefaults__, "length", 16)
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr("narrowbit._tune.timing.copies_to_rotate", lambda _: 1)


def _prose(name):
    # One page cuts its texts from 320,000 bytes into this file.
    count = 100_000 if name == "wikitext2-test.txt" else 1000
    return " ".join(random.Random(name).choices(_WORDS, k=count))


def _language_model(path):
    tiny_model(max_position_embeddings=64).save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)


def _pipeline(family, path):
    pytest.importorskip("diffusers", reason="needs the diffusion extra")
    from tiny_pipelines import tiny_pipeline

    tiny_pipeline(family).save_pretrained(path)


def _shrink_calls(monkeypatch):
    """At the sizes that suit the real pipelines, even tiny ones take minutes."""
    import diffusers

    from tiny_pipelines import call_options

    for kind, family in ((diffusers.FluxPipeline, "flux"), (diffusers.WanPipeline, "wan")):
        if not hasattr(kind.__call__, "is_shrunk"):
            monkeypatch.setattr(kind, "__call__", _shrunk(kind.__call__, call_options(family)))


def _shrunk(call, small):
    @functools.wraps(call)
    def shrunk(*arguments, **options):
        return call(*arguments, **options | small)

    shrunk.is_shrunk = True
    return shrunk


def _picture(seed, path):
    image = pytest.importorskip("PIL.Image", reason="needs the diffusion extra")
    y, x = np.mgrid[:48, :48]
    shading = np.stack([np.sin(x / 5), np.cos(y / 7), np.sin((x + y) / 9)], axis=-1)
    grain = np.random.default_rng(seed).normal(0, 1, shading.shape)
    image.fromarray((128 + 100 * shading + grain).astype(np.uint8)).save(path)


def _pictures(seed, path):
    path.mkdir()
    _picture(seed, path / "fox.png")


_PIPELINES = {"black-forest-labs/FLUX.1-dev": "flux", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": "wan"}
_MAKERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _language_model,
    "peers/gptq": _language_model,
    **{name: functools.partial(_pipeline, family) for name, family in _PIPELINES.items()},
    "bf16.png": functools.partial(_picture, 0),
    "fp8.png": functools.partial(_picture, 1),
    "before/": functools.partial(_pictures, 0),
    "after/": functools.partial(_pictures, 1),
}
