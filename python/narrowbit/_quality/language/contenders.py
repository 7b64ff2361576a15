"""The two models of a language gate. One that the caller passed in is never changed."""

import contextlib
import os
from typing import Any

import torch
from torch import nn

from narrowbit._calibration.inputs import input_device
from narrowbit._checkpoint import models
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.loading import read_config
from narrowbit._device import choose_device
from narrowbit._nn.census import scheme_name


class Contender:
    """A model object, or a folder or hub id whose weights are not read until `load`."""

    def __init__(self, role: str, given: Any) -> None:
        self._role, self._given = role, given
        self.tokenizer: Any = None
        if isinstance(given, nn.Module):
            self._check_kind(given)
            self.config: Any = given.config
            origin = str(getattr(given, "name_or_path", ""))
            self.name = origin or type(given).__name__
            if scheme := scheme_name(given):
                self.name += f" in {scheme}"
            if origin:
                with contextlib.suppress(OSError, ValueError):  # its files may be gone
                    self.tokenizer = models.load_tokenizer(Source(origin))
        else:
            self.name = os.fspath(given)
            source = Source(given)
            options = {"trust_remote_code": False}
            self.config = read_config(source.name, source.config_file(), options)[0]
            if self.config.is_encoder_decoder or not self.vocabulary:
                raise self._wrong_kind(f"{self.config.model_type} model")
            self.tokenizer = models.load_tokenizer(source)

    @property
    def vocabulary(self) -> int:
        return getattr(self.config.get_text_config(), "vocab_size", 0)

    @property
    def device(self) -> torch.device | None:
        return input_device(self._given) if isinstance(self._given, nn.Module) else None

    def load(self, device: torch.device, dtype: torch.dtype | None) -> Any:
        if isinstance(self._given, nn.Module):
            if dtype not in (None, self._given.dtype):
                raise ValueError(f"the {self._role} is in {self._given.dtype}, not in {dtype}")
            return self._given
        model = models.load_model(Source(self._given), device, dtype=dtype or "auto")
        self._check_kind(model)
        return model

    def _check_kind(self, model: Any) -> None:
        is_causal = hasattr(model, "can_generate") and models.writes_text(model)
        if not is_causal or model.config.is_encoder_decoder:
            raise self._wrong_kind(type(model).__name__)

    def _wrong_kind(self, kind: str) -> ValueError:
        return ValueError(
            f"the {self._role} is a {kind}, "
            "but the gate needs a causal language model, a pipeline, an image or a clip"
        )


def common_device(name: str | None, contenders: list[Contender]) -> torch.device:
    """Where to load: beside a model object, which is never moved."""
    placed = [device for one in contenders if (device := one.device) is not None]
    if name is None and placed:
        return placed[0]
    device = choose_device(name)
    for own in placed:
        if own.type != device.type or device.index not in (None, own.index):
            raise ValueError(f"a model is on {own}, and the gate does not move it to {device}")
    return placed[0] if placed else device
