"""A command that is asked to stop leaves nothing behind."""

import signal

import pytest

from checkpoint.support import contents
from narrowbit._checkpoint.streaming import shards


@pytest.fixture
def quantize(run, models, tmp_path, monkeypatch):
    """Sends this process some signals once a shard is on disk."""

    def quantize(*numbers, options=()):
        def save_and_signal(*arguments, **keywords):
            save(*arguments, **keywords)
            assert [*tmp_path.glob("out.partial-*/*/shard-*")]
            for number in numbers:
                assert signal.getsignal(number) != signal.SIG_DFL  # which would end pytest
                signal.raise_signal(number)

        monkeypatch.setattr(shards, "save_file", save_and_signal)
        return run("quantize", models / "llama", "--scheme=nf4", "-o", tmp_path / "out", *options)

    save = shards.save_file
    usual = {one: signal.signal(one, signal.SIG_DFL) for one in (signal.SIGTERM, signal.SIGHUP)}
    yield quantize
    for number, handler in usual.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_no_partial_folder_stays(quantize, tmp_path, number, status):
    assert quantize(number).status == status
    assert [*tmp_path.iterdir()] == []
    assert signal.getsignal(number) == signal.SIG_DFL


def test_the_old_checkpoint_stays(quantize, tmp_path):
    assert quantize().status == 0
    before = contents(tmp_path / "out")
    assert quantize(signal.SIGTERM, options=["--force", "--skip=up_proj"]).status == 143
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert contents(tmp_path / "out") == before


def test_nohup_is_respected(quantize):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert quantize(signal.SIGHUP).status == 0
