import json
import math
import weakref

import numpy as np
import pytest
import torch

import narrowbit
from gating import figures_of, gate_case
from narrowbit._quality.visual import pipelines
from narrowbit._quality.visual.rendering import RenderSettings, render

diffusers = pytest.importorskip("diffusers")
from tiny_pipelines import FAMILIES, PROMPT, call_options, tiny_pipeline  # noqa: E402


def gate(*pair, family="flux", **given):
    options = call_options(family)
    small = {
        "size": (options.pop("width"), options.pop("height")),
        "steps": options.pop("num_inference_steps"),
        "frames": options.pop("num_frames", None),
        "options": options,
        "prompts": PROMPT,
        "full_resolution": True,
    }
    return gate_case(*pair, **small | given)


def quantized_layers(pipeline):
    return {
        f"{component}.{name}"
        for component, model in pipeline.components.items()
        if isinstance(model, torch.nn.Module)
        for name, layer in model.named_modules()
        if isinstance(layer, narrowbit.QuantizedLinear)
    }


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    tiny_pipeline("flux").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", [*FAMILIES, "wan-2.2"])
def test_each_family_goes_through_the_gate(family, device, tmp_path):
    reference, candidate = tmp_path / "float", tmp_path / "fp8"
    tiny_pipeline(family).save_pretrained(reference)
    quantized = narrowbit.quantize(narrowbit.load(reference, dtype=torch.bfloat16), "fp8")
    narrowbit.save(quantized, candidate)

    case = gate(reference, candidate, family=family, device=device, seeds=[1, 2])
    is_video = family.startswith("wan")
    assert case.passed
    assert case.task == ("video" if is_video else "image")
    assert ("flicker" in figures_of(case)) == is_video
    assert 0 < case.metrics[0].interval[0] < case.metrics[0].worst
    assert [(one.name, one.seed) for one in case.samples] == [(PROMPT, 1), (PROMPT, 2)]
    assert len(case.samples[0].frame_lpips) == (5 if is_video else 0)
    assert {layer.name for layer in case.layers} == quantized_layers(quantized)
    assert all(0 < layer.error < 0.1 for layer in case.layers)
    assert case.candidate_cost.weight_bytes < case.reference_cost.weight_bytes
    assert case.candidate_cost.peak_bytes >= case.candidate_cost.weight_bytes
    assert case.settings.items() >= {"dtype": "bfloat16", "size": "32x32", "steps": 2}.items()
    by_scheme = gate(reference, family=family, scheme="fp8", device=device, seeds=[1, 2])
    assert by_scheme.samples == case.samples


def test_a_pipeline_against_itself_scores_zero(flux, device):
    case = gate(flux, flux, device=device, prompts=None)
    assert (figures_of(case)["lpips"], len(case.samples), case.layers) == (0, 4, ())
    assert case.settings["quantized"].startswith("0.0%")


def test_the_reference_is_gone_before_the_candidate_loads(flux, monkeypatch):
    models, alive, load = [], [], pipelines.load

    def watched(*arguments, **options):
        alive.append(sum(model() is not None for model in models))
        pipeline = load(*arguments, **options)
        models.extend(map(weakref.ref, [pipeline.vae, *pipeline.transformer.modules()]))
        return pipeline

    monkeypatch.setattr(pipelines, "load", watched)
    gate(flux, flux, noise_floor=True)
    assert alive == [0, 0]
    assert not any(model() for model in models)


def test_a_scheme_leaves_the_callers_pipeline_as_it_was(device):
    pipeline = tiny_pipeline("flux").to(device)
    settings = RenderSettings(options=call_options("flux"))
    before, state = render(pipeline, PROMPT, 0, settings), torch.get_rng_state()
    case = gate(pipeline, scheme="int8-static", calibration=["a tree"], attention="int8")
    assert torch.equal(torch.get_rng_state(), state)
    assert figures_of(case)["lpips"] > 0
    assert {layer.scheme for layer in case.layers} >= {"int8-static"}
    assert not quantized_layers(pipeline)
    assert np.array_equal(render(pipeline, PROMPT, 0, settings), before)


def test_a_source_takes_the_dtype_of_an_object(flux):
    assert figures_of(gate(tiny_pipeline("flux"), flux))["lpips"] == 0


def test_the_noise_floor_lies_between_zero_and_a_coarse_scheme(flux, device):
    found = figures_of(gate(flux, scheme="nf4", noise_floor=True, device=device))
    assert 0 < found["noise_floor"] < found["lpips"]


def test_no_noise_floor_is_made_up_without_another_kernel(flux):
    only_one = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with only_one, pytest.raises(ValueError, match="there is no noise floor"):
        gate(flux, scheme="fp8", noise_floor=True)


def test_offloading_lowers_the_peak_and_keeps_the_figures(flux, cuda):
    whole, offloaded = (gate(flux, scheme="fp8", device=cuda, offload=on) for on in (False, True))
    assert offloaded.samples == whole.samples
    assert len(offloaded.layers) == len(whole.layers)
    assert offloaded.candidate_cost.peak_bytes < whole.candidate_cost.peak_bytes


@pytest.mark.parametrize("family", ["flux", "wan"])
@pytest.mark.parametrize("part", ["transformer", "vae"])
def test_nan_fails_whatever_the_limit(family, part):
    broken = tiny_pipeline(family)
    layer = broken.transformer.proj_out if part == "transformer" else broken.vae.decoder.conv_out
    layer.bias.data[0] = math.nan
    case = gate(tiny_pipeline(family), broken, family=family, max_lpips=100)
    assert not case.passed
    assert case.faults == (f"the candidate's output holds NaN or inf: {PROMPT!r} with seed 42",)


def test_nan_that_the_decoder_hides_fails_too():
    broken = tiny_pipeline("flux")
    broken.transformer.proj_out.bias.data[0] = math.inf
    broken.vae.decoder.register_forward_pre_hook(lambda _, x: x[0].nan_to_num(0, 0, 0))
    assert "NaN or inf" in gate(tiny_pipeline("flux"), broken, max_lpips=100).faults[0]


def test_blank_output_fails_whatever_the_limit():
    broken = tiny_pipeline("flux")
    broken.vae.decoder.conv_out.weight.data.zero_()
    assert (
        "candidate's output is blank" in gate(tiny_pipeline("flux"), broken, max_lpips=9).faults[0]
    )


def test_seeds_prompts_and_options_reach_the_pipeline():
    pipeline, options = tiny_pipeline("flux"), call_options("flux") | {"guidance_scale": 9.0}
    expected = pipeline("a dog", generator=torch.Generator().manual_seed(7), **options).images[0]
    case = gate_case(pipeline, pipeline, prompts=["a", "a dog"], seeds=[3, 7], options=options)
    assert np.array_equal(case.samples[3].reference, np.asarray(expected))


def test_pipelines_without_text_take_classes_or_nothing():
    dit = diffusers.DiTPipeline(
        diffusers.DiTTransformer2DModel(2, 16, out_channels=4, num_layers=1, sample_size=16).eval(),
        tiny_pipeline("flux").vae,
        diffusers.DDIMScheduler(),
        id2label={5: "ray"},
    )
    named, numbered = gate_case(dit, scheme="fp8", prompts=["ray", "5"], steps=2).samples
    assert named.scores == numbered.scores
    with pytest.raises(ValueError, match="draws classes"):
        gate_case(dit, dit, prompts="a ray")

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(16, block_out_channels=[32], layers_per_block=1, **blocks)
    ddpm = diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler())
    assert [one.seed for one in gate_case(ddpm, ddpm, steps=2).samples] == [42, 43, 44, 45]
    with pytest.raises(ValueError, match="takes no prompt"):
        gate_case(ddpm, ddpm, prompts="a ray")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"scheme": "fp8-static"}, "needs calibration"),
        ({"scheme": "nf4", "calibration": ["a"]}, "has no use with nf4"),
        ({"seeds": [1, 1]}, "hold 1 twice"),
        ({"frames": 5}, "FluxPipeline has no such setting"),
        ({"task": "video"}, "that of FluxPipeline is image"),
        ({"options": {"negativ_prompt": ""}}, "has no option 'negativ_prompt'"),
        ({"options": {"output_type": "latent"}}, "as narrowbit sets it"),
        ({"options": {"num_images_per_prompt": 2}}, "made 2 outputs"),
        ({"options": {"guidance_scale": "high"}}, "FluxPipeline failed on"),
        ({"options": {"latents": 1}}, "FluxPipeline failed on"),
        ({"dtype": "bfloat16"}, "the pipeline's is torch.float32"),
        ({"offload": True}, "offloading needs"),
    ],
)
def test_bad_requests_name_their_cause(given, cause):
    with pytest.raises(ValueError, match=cause):
        gate(tiny_pipeline("flux"), **{"scheme": "fp8"} | given)


def test_an_offloaded_object_is_not_copied():
    pipeline = tiny_pipeline("flux")
    pipeline.transformer.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with pytest.raises(ValueError, match="transformer has hooks"):
        gate(pipeline, scheme="fp8")
    assert figures_of(gate(pipeline, tiny_pipeline("flux")))["lpips"] == 0


def test_two_dtypes_are_never_compared_on_different_noise():
    wide, narrow = (tiny_pipeline("flux", dtype=one) for one in (torch.float32, torch.bfloat16))
    other_noise = gate(wide, wide, seeds=[1, 2]).samples
    unrelated = gate_case(*(one.reference for one in other_noise), full_resolution=True)
    try:
        found = figures_of(gate(wide, narrow))["lpips"]
    except ValueError as error:  # whether the noise is the same depends on PyTorch's release
        assert "different noise" in str(error)  # noqa: PT017
    else:
        assert found < figures_of(unrelated)["lpips"] / 10


def test_a_pipeline_that_was_quantized_in_place_is_not_its_own_reference():
    reference = tiny_pipeline("flux")
    candidate = narrowbit.quantize(type(reference)(**reference.components), "nf4")
    with pytest.raises(ValueError, match="one quantized model"):
        gate(reference, candidate)


def test_a_copy_never_runs_the_references_forward():
    pipeline = tiny_pipeline("flux")
    pipeline.transformer.forward = torch.compile(pipeline.transformer.forward, backend="eager")
    with pytest.raises(ValueError, match="a `forward` in the pipeline's transformer was replaced"):
        gate(pipeline, scheme="nf4")


def test_a_calibration_file_may_hold_calls_as_for_quantize(flux, tmp_path):
    call = {"prompt": "a tree", **call_options("flux")}
    (tmp_path / "calls.jsonl").write_text(json.dumps(call))
    by_file, by_prompt = (
        gate(flux, scheme="fp8-static", calibration=given)
        for given in (tmp_path / "calls.jsonl", ["a tree"])
    )
    assert by_file.samples == by_prompt.samples
    assert by_file.settings["calibration"] == [repr(call)]


@pytest.mark.parametrize(
    "given", [{"skip": "typo"}, {"include": "typo"}, {"calibration": [{"typo": 1}]}]
)
def test_a_wrong_name_is_refused_before_anything_renders(given):
    pipeline = tiny_pipeline("flux")
    pipeline.transformer.register_forward_hook(lambda *_: pytest.fail("it rendered"))
    with pytest.raises(ValueError, match="'typo'"):
        gate(pipeline, scheme="fp8", **given)
