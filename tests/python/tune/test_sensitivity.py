"""Estimated harms, against what quantizing each layer alone really does."""

import statistics

import pytest
import torch

from narrowbit._calibration import study_model
from narrowbit._nn import SCHEMES
from narrowbit._quality.language.windows import scored_logits
from narrowbit._quantize import plan_candidates
from narrowbit._tune.language import kl_probe
from narrowbit._tune.pipelines import output_probe
from narrowbit._tune.sensitivity import probe_harms
from narrowbit._tune.taps import tapped_attention
from narrowbit._tune.variants import Variants
from tiny_models import tiny_model, token_ids


def variants_of(model, inputs, schemes):
    candidates = plan_candidates(model, None)
    schemes = [SCHEMES[name] for name in schemes]
    wanted = dict.fromkeys(candidates.layers, schemes)
    study = study_model(model, candidates.layers, wanted, inputs, None, lambda *_: None)
    return Variants(model, study, dict.fromkeys(candidates.aliases, schemes))


def mean_harms(variants, attention, probes):
    found = [probe_harms(variants, attention, probe).values for probe in probes]
    return {key: sum(own[key] for own in found) / len(found) for key in found[0]}


def quantized_alone(variants, name, scheme):
    stand_in = variants.stand_in(name, SCHEMES[scheme])
    module = variants.model.get_submodule(name)
    return module.register_forward_hook(lambda _, inputs, output: stand_in(*inputs))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
@torch.no_grad()
def test_kl_is_estimated_for_every_layer_scheme_and_attention(architecture, device):
    model = tiny_model(architecture, initializer_range=0.06).to(device)
    variants = variants_of(model, [token_ids(16, 48)], ["int4", "int8"])
    windows = token_ids(8, 48, seed=1, device=device)
    block = "transformer.h.0.attn" if architecture == "gpt2" else "model.layers.0.self_attn"
    # Random attention averages all values, whose errors then add up across any stretches.
    probes = [kl_probe(model, *pair)._replace(stretches=1) for pair in enumerate([*windows] * 6)]
    harms = mean_harms(variants, [block], probes)
    assert len(harms) == 2 * len(variants.wanted) + 1

    def predictions():
        return model(windows).logits[:, 24:-1].double().log_softmax(-1)

    expected = predictions()
    assert expected.shape[1] == len(scored_logits(model, windows[0]))
    ratios = {}
    for (name, scheme), harm in harms.items():
        with (
            tapped_attention(model.get_submodule(name), lambda call, _: call.in_int8(force=True))
            if name == block
            else quantized_alone(variants, name, scheme)
        ):
            kl = (expected.exp() * (expected - predictions())).sum(-1).mean()
        ratios[name, scheme] = harm / kl.item()
    if architecture == "mixtral":  # before a router, an error may change a route, which is a jump
        ratios = {key: ratio for key, ratio in ratios.items() if "1.mlp.experts" in key[0]}
    assert 0.7 < statistics.median(ratios.values()) < 1.4
    assert 0.4 < min(ratios.values()) < max(ratios.values()) < 2.5


@torch.no_grad()
def test_a_denoisers_relative_error_is_estimated():
    layers = (torch.nn.Linear(64, 64) if index % 2 == 0 else torch.nn.GELU() for index in range(5))
    model, input = torch.nn.Sequential(*layers), torch.randn(50, 64)
    variants = variants_of(model, [torch.randn(500, 64)], ["int4"])
    harms = mean_harms(
        variants, [], [output_probe(seed, (model, (input,), {})) for seed in range(150)]
    )
    expected = model(input)
    assert len(harms) == 3
    for (name, scheme), harm in harms.items():
        with quantized_alone(variants, name, scheme):
            error = (model(input) - expected).square().sum() / expected.square().sum()
        assert harm == pytest.approx(error.item(), rel=0.35)


def test_a_probe_takes_one_pass_and_leaves_no_trace():
    model = tiny_model(num_hidden_layers=4, dtype=torch.bfloat16).train()
    variants = variants_of(model, [token_ids()], ["int4", "int8", "fp8", "int8-weight"])
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(1)):
        harms = probe_harms(variants, [], kl_probe(model, 0, token_ids()[0]))
    assert (len(calls), len(harms.values)) == (1, 4 * 7 * 4)
    assert all(parameter.grad is None for parameter in model.parameters())
    for module in model.modules():
        assert module.training
        assert not module._forward_hooks
        assert "forward" not in vars(module)
