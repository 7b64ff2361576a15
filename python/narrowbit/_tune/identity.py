"""What a search's saved steps depend on, spelled the same way in every process."""

import hashlib
import os
from collections.abc import Mapping

import torch

import narrowbit
from narrowbit._calibration.fingerprint import add_to_digest
from narrowbit._calibration.inputs import input_device
from narrowbit._tune.subject import Subject, models_in


def identity_of(subject: Subject) -> str:
    """A hash of the weights, the data and the machine. Limits and goals are not in it."""
    digest, models = hashlib.sha256(), models_in(subject)
    machine = _machine(input_device(subject.model))
    configs = [settings_of(model) for model in models]
    add_to_digest(digest, (machine, configs, subject.skip, subject.identity()))
    add_to_digest(digest, [model.state_dict() for model in models])
    return digest.hexdigest()


def settings_of(component: object) -> object:
    config = getattr(component, "config", None)
    if isinstance(config, Mapping):
        # diffusers orders its keys, and its private list of defaults, as a set happens to.
        return {key: value for key, value in config.items() if not key.startswith("_")}
    return str(config), getattr(config, "_attn_implementation", None)


def _machine(device: torch.device) -> object:
    hardware = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    # These choose kernels.
    names = {name for name in os.environ if name.startswith("NARROWBIT_")} - {"NARROWBIT_LOG"}
    variables = {name: os.environ[name] for name in names}
    return narrowbit.__version__, str(torch.__version__), hardware, gpu, variables
