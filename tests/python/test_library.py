"""Importing under a PyTorch that does not fit."""

import importlib.metadata
import re
import runpy
import sys

import pytest
import torch

import narrowbit._library


def assert_import_names_both_versions():
    versions = (
        f"narrowbit {importlib.metadata.version('narrowbit')} under torch {torch.__version__}"
    )
    with pytest.raises(ImportError, match=re.escape(versions)):
        runpy.run_path(narrowbit._library.__file__)


def test_a_torch_that_cannot_exchange_tensors(monkeypatch):
    monkeypatch.setattr(torch, "Tensor", type("Tensor", (), {}))
    assert_import_names_both_versions()


def test_a_core_that_does_not_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "narrowbit._native", None)
    assert_import_names_both_versions()
