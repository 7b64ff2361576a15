import numpy as np
import pytest

from lpips_backbones import random_backbone, trained_backbones


@pytest.fixture(scope="session")
def random_weights(tmp_path_factory):
    return random_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def trained_weights(tmp_path_factory):
    """A test that uses it needs the `hub` mark."""
    return trained_backbones(tmp_path_factory.mktemp("backbones"))


@pytest.fixture(autouse=True)
def _no_backbone_download(random_weights, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("the network is unreachable")

    monkeypatch.setattr("torch.hub.download_url_to_file", refuse)
    monkeypatch.setenv("NARROWBIT_LPIPS_WEIGHTS", random_weights)


@pytest.fixture
def picture():
    """Makes bytes with smooth shading and some grain. Each seed has other grain."""

    def make(seed=0, height=40, width=48):
        y, x = np.mgrid[:height, :width]
        shading = np.stack([np.sin(x / 5), np.cos(y / 7), np.sin((x + y) / 9)], axis=-1)
        grain = np.random.default_rng(seed).normal(0, 6, shading.shape)
        return (128 + 100 * shading + grain).clip(0, 255).astype(np.uint8)

    return make


@pytest.fixture
def clip(picture):
    def make(seed=0, frames=5, **size):
        return np.stack([np.roll(picture(seed, **size), 2 * step, 1) for step in range(frames)])

    return make
