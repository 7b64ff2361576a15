import functools
import sys

import pytest
import torch
from safetensors.torch import save_file

from gating import gate_case
from lpips_backbones import random_backbone, random_features


@pytest.fixture
def gate(picture):
    return lambda **options: gate_case(picture(0), picture(1), full_resolution=True, **options)


@pytest.fixture
def torchvision_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("NARROWBIT_LPIPS_WEIGHTS")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    return tmp_path / "hub" / "checkpoints"


def test_the_default_is_torchvisions_file_and_gives_torchmetrics_own_score(
    gate, picture, torchvision_cache, monkeypatch
):
    from torchmetrics.functional.image import learned_perceptual_image_patch_similarity as lpips
    from torchvision.models import AlexNet_Weights, alexnet

    with torch.device("meta"):
        empty = alexnet().state_dict()
    state = {key: torch.zeros(1).expand(tensor.shape) for key, tensor in empty.items()}
    name = AlexNet_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    torch.save(state | random_features(), torchvision_cache / name)
    case = gate()
    # torchmetrics' own call cannot read its heads under newer PyTorch.
    monkeypatch.setattr(torch, "load", functools.partial(torch.load, weights_only=False))
    pair = (torch.tensor(picture(seed)).permute(2, 0, 1)[None] / 127.5 - 1 for seed in (0, 1))
    assert case.metrics[0].value == pytest.approx(float(lpips(*pair)), rel=1e-4)
    assert case.settings["backbone_weights"].startswith("torchvision")
    assert gate(backbone_weights=torchvision_cache).metrics == case.metrics


def test_offline_the_error_says_what_to_do(gate, torchvision_cache):
    with pytest.raises(OSError, match=r"could not download.*unreachable.*--backbone-weights"):
        gate()


def test_a_hub_id_is_read_like_timms_repositories(gate, tmp_path, monkeypatch):
    asked = []

    def cached_file(repository, name, **options):
        asked.append((repository, name))
        if repository != "timm/vgg16.tv_in1k":
            raise OSError("not a valid model identifier\nand further advice")
        return tmp_path / name

    save_file(
        random_features("vgg") | {"head.fc.bias": torch.ones(9)}, tmp_path / "model.safetensors"
    )
    monkeypatch.setattr("narrowbit._checkpoint.files.cached_file", cached_file)
    case = gate(backbone="vgg", backbone_weights="timm/vgg16.tv_in1k")
    assert asked == [("timm/vgg16.tv_in1k", "model.safetensors")]
    assert case.metrics == gate(backbone="vgg", backbone_weights=tmp_path).metrics
    assert case.settings["backbone"] == "vgg"
    with pytest.raises(OSError, match=r"hub did not provide them: not a valid model identifier$"):
        gate(backbone_weights="timm/absent")


def test_the_report_tells_different_weights_apart(gate, tmp_path):
    save_file(random_features(), tmp_path / "a.safetensors")
    first = gate(backbone_weights=tmp_path).settings["backbone_weights"]
    save_file(random_features() | {"features.0.bias": torch.ones(64)}, tmp_path / "a.safetensors")
    assert gate(backbone_weights=tmp_path).settings["backbone_weights"] != first


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (None, r"needs a tensor features\.6\.weight"),
        (torch.ones(3, 3), r"of shape \[384, 192, 3, 3\]"),
        (torch.zeros(384, 192, 3, 3), "all zero"),
    ],
)
def test_damaged_weights_are_refused(gate, tmp_path, tensor, cause):
    features = random_features() | {"features.6.weight": tensor}
    torch.save(features, tmp_path / "weights.pth")
    with pytest.raises(ValueError, match=cause):
        gate(backbone_weights=tmp_path / "weights.pth")


def test_wrong_sources_are_named(gate, tmp_path):
    with pytest.raises(FileNotFoundError, match="has none"):
        gate(backbone_weights=tmp_path)
    with pytest.raises(FileNotFoundError, match="do not exist"):
        gate(backbone_weights=tmp_path / "absent")
    with pytest.raises(ValueError, match="choose the backbone 'alex'"):
        gate(backbone="vgg", backbone_weights=random_backbone(tmp_path))
    for name in ("text.safetensors", "text.pth"):
        (tmp_path / name).write_text("not weights")
        with pytest.raises(ValueError, match="is not a safetensors file or a PyTorch state dict"):
            gate(backbone_weights=tmp_path / name)


def test_a_missing_package_names_the_extra(gate, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.functional.image.lpips", None)
    with pytest.raises(ImportError, match=r"narrowbit\[diffusion\]"):
        gate()
