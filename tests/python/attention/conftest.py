import logging

import pytest


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")


@pytest.fixture
def choices(caplog):
    """Gives, for each call since it was last asked, "int8" or why PyTorch's attention ran."""
    caplog.set_level(logging.DEBUG, "narrowbit")

    def take():
        lines = [line for line in caplog.messages if line.startswith("attention")]
        caplog.clear()
        return [line.partition("PyTorch's, as ")[2] or "int8" for line in lines]

    return take
