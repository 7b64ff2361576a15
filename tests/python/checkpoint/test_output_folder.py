"""Saving is all or nothing, and destroys nothing that it was not asked to."""

import os
import stat

import pytest
import torch

import narrowbit
from checkpoint.support import contents, output, quantized, saved
from full_disk import files_limited_to
from narrowbit._checkpoint import folder as folder_module
from narrowbit._checkpoint.saving import save_with
from tiny_models import tiny_model, tiny_tokenizer


@pytest.fixture
def old(tmp_path):
    return saved(quantized(seed=1), tmp_path / "a modèl")


@pytest.fixture(params=["exchange", "two renames"])
def _each_swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(folder_module, "_exchange", lambda first, second: False)


def test_no_overwriting_without_force(old):
    before = contents(old)
    with pytest.raises(FileExistsError, match="force"):
        narrowbit.save(quantized(), old)
    assert contents(old) == before


@pytest.mark.usefixtures("_each_swap")
def test_force_replaces_the_checkpoint_and_keeps_other_files(old):
    tiny_tokenizer().save_pretrained(old)
    (old / "model-00001-of-00002.safetensors").write_text("stale")
    (old / "runs").mkdir()
    own = {"README.md": b"mine", "runs/config.json": b"mine too"}
    for name, content in own.items():
        (old / name).write_bytes(content)
    narrowbit.save(quantized(), old, force=True)
    assert os.listdir(old.parent) == [old.name]
    assert contents(old) == contents(saved(quantized(), old.parent / "new")) | own


@pytest.mark.parametrize("name", ["thesis.tex", "config.json"])
def test_force_spares_a_folder_that_is_no_checkpoint(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match="is not a checkpoint"):
        narrowbit.save(quantized(), tmp_path, force=True)
    assert contents(tmp_path) == {name: b"{}"}


def test_force_spares_the_source(old, tmp_path, monkeypatch):
    inner = saved(quantized(), old / "inner")
    (tmp_path / "link").symlink_to(inner)
    monkeypatch.chdir(old)
    model = narrowbit.load("inner")
    monkeypatch.chdir(tmp_path)
    for target in (inner, "link", old):
        with pytest.raises(FileExistsError, match="holds the source"):
            narrowbit.save(model, target, force=True)


def test_force_spares_a_model_cache(old, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in old.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    with pytest.raises(FileExistsError, match="model cache"):
        narrowbit.save(quantized(), tmp_path / "snapshot", force=True)


def test_unusable_destinations(tmp_path, monkeypatch):
    model = quantized()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileExistsError, match="working directory"):
        narrowbit.save(model, ".")
    (tmp_path / "file").touch()
    for target in ("file", "file/below"):
        with pytest.raises(NotADirectoryError, match="is a file"):
            narrowbit.save(model, target, force=True)


@pytest.mark.parametrize("replacing", [False, True])
def test_full_disk_changes_nothing(replacing, old):
    before, model = contents(old.parent), quantized()
    with pytest.raises(OSError, match="could not write"), files_limited_to(100_000):
        narrowbit.save(model, old if replacing else old.parent / "new", force=True)
    assert os.listdir(old.parent) == [old.name]
    assert contents(old.parent) == before


def test_kill_at_the_last_moment_would_leave_only_the_old_checkpoint(old, monkeypatch):
    before, swap, seen = contents(old), folder_module._swap, []

    def look_then_swap(staged, target):
        seen.extend([contents(old), list(old.parent.glob("*/config.json"))])
        swap(staged, target)

    monkeypatch.setattr(folder_module, "_swap", look_then_swap)
    narrowbit.save(quantized(), old, force=True)
    assert seen == [before, [old / "config.json"]]


def test_folder_that_appears_while_saving_is_spared(tmp_path):
    target = tmp_path / "model"
    with pytest.raises(FileExistsError):
        save_with(quantized(), target, lambda staged: saved(quantized(seed=1), target))
    assert torch.equal(output(narrowbit.load(target)), output(quantized(seed=1)))


def test_files_follow_the_umask(tmp_path):
    previous = os.umask(0o027)
    try:
        folder = saved(quantized(), tmp_path / "new" / "parents")
    finally:
        os.umask(previous)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o750
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o640}


def test_what_cannot_be_saved(tmp_path):
    plain = narrowbit.quantize(torch.nn.Sequential(torch.nn.Linear(8, 8)), "int8")
    with pytest.raises(TypeError, match=r"is a Sequential.*state_dict"):
        narrowbit.save(plain, tmp_path / "out")
    with pytest.raises(ValueError, match="no quantized layer"):
        narrowbit.save(tiny_model(), tmp_path / "out")
    with pytest.raises(
        ValueError, match="format is 'gguf', but needs to be one of compressed-tensors"
    ):
        narrowbit.save(quantized(), tmp_path / "out", format="gguf")
    assert not os.listdir(tmp_path)


def test_force_spares_a_float_model_whose_folder_the_model_does_not_know(tmp_path):
    tiny_model().save_pretrained(tmp_path / "sub")
    before = contents(tmp_path)
    model = narrowbit.quantize(narrowbit.load(tmp_path, subfolder="sub"), "nf4")
    with pytest.raises(FileExistsError, match="holds no quantized model"):
        narrowbit.save(model, tmp_path / "sub", force=True)
    assert contents(tmp_path) == before


def test_force_leaves_no_adapter_to_be_applied_to_another_model(old):
    (old / "adapter_config.json").write_text("{}")
    before = contents(old)
    with pytest.raises(FileExistsError, match="holds a PEFT adapter"):
        narrowbit.save(quantized(), old, force=True)
    assert contents(old) == before
