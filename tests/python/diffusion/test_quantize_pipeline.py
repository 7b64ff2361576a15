import pytest
import torch

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import narrowbit
from diffusion.support import calibration_for, float_names, predictions, quantized_names, tensors_of
from narrowbit._diffusion import denoisers, quantize_pipeline
from narrowbit._nn import SCHEMES
from tiny_models import error_limit, relative_error
from tiny_pipelines import FAMILIES, PROMPT, call_options, tiny_pipeline


@pytest.mark.parametrize(
    ("family", "scheme"),
    [*(("flux", scheme) for scheme in SCHEMES), *((family, "fp8") for family in FAMILIES[1:])],
)
def test_stays_close_to_the_float_pipeline(family, scheme, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    pipeline = tiny_pipeline(family, dtype=dtype).to(device)
    reference, before = predictions(pipeline, family), tensors_of(pipeline)
    calibration = calibration_for(scheme, family)
    assert narrowbit.quantize(pipeline, scheme, calibration=calibration) is pipeline

    error = relative_error(predictions(pipeline, family), reference)
    assert 0 < error < error_limit(scheme, int8=0.03, fp8=0.06)
    after = tensors_of(pipeline)
    assert {key.partition(".")[0] for key in after if after[key] != before.get(key)} == {
        "transformer"
    }
    codes = [
        pipeline.transformer.get_submodule(n).weight for n in quantized_names(pipeline.transformer)
    ]
    assert {tensor.dtype for tensor in codes} == {SCHEMES[scheme].dtype}
    assert pipeline.transformer.dtype == dtype


def test_both_of_wans_experts_and_their_shares():
    pipeline = tiny_pipeline("wan-2.2", dtype=torch.bfloat16)
    assert list(denoisers(pipeline)) == ["transformer", "transformer_2"]
    weights = {
        name: sum(tensor.numel() for tensor in model.parameters())
        for name, model in pipeline.components.items()
        if isinstance(model, torch.nn.Module)
    }
    report = quantize_pipeline(pipeline, "nf4")
    in_blocks = 2 * (8 * 64 * 64 + 2 * 64 * 192)  # two attentions and a feed-forward, twice
    assert {name: tuple(vars(share).values()) for name, share in report.components.items()} == {
        name: (in_blocks * name.startswith("transformer"), total) for name, total in weights.items()
    }
    assert f"{2 * in_blocks / sum(weights.values()):.1%} of the weights" in report.summary()[0]
    assert (
        pipeline.transformer_2.condition_embedder.time_embedder.linear_1.weight.dtype
        == torch.float32
    )
    assert predictions(pipeline, "wan-2.2").isfinite().all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["text_encoder_2"]}, {"text_encoder_2", "transformer"}),
        ({"include": ["text_enc*"], "skip": ["transformer"]}, {"text_encoder", "text_encoder_2"}),
        ({"include": ["vae"], "skip": ["text_encoder"]}, {"vae", "transformer"}),
    ],
)
def test_other_components_when_named(options, expected):
    pipeline = tiny_pipeline("flux")
    reference = predictions(pipeline, "flux")
    narrowbit.quantize(pipeline, "fp8", **options)
    names = ("text_encoder", "text_encoder_2", "vae", "transformer")
    assert {name for name in names if quantized_names(getattr(pipeline, name))} == expected
    assert 0 < relative_error(predictions(pipeline, "flux", output_type="np"), reference) < 0.06


def test_layers_by_name():
    pipeline = tiny_pipeline("flux")
    usual = float_names(narrowbit.quantize(tiny_pipeline("flux"), "int8").transformer)
    # Naming the component itself must not take its sensitive layers.
    include = ["transformer", "norm1*.linear", "norm_out.linear"]
    narrowbit.quantize(pipeline, "int8", include=include, skip=["transformer.norm_out", "ff"])
    block = "transformer_blocks.0"
    now = float_names(pipeline.transformer)
    assert usual - now == {f"{block}.norm1.linear", f"{block}.norm1_context.linear"}
    assert now - usual == {f"{block}.ff.net.0.proj", f"{block}.ff.net.2"}


def test_a_layer_whose_dtype_the_model_reads_stays_float(caplog):
    pipeline = tiny_pipeline("z-image")
    narrowbit.quantize(pipeline, "fp8", include=["t_embedder.mlp.*", "adaLN_modulation.*"])
    assert "t_embedder.mlp.0" in float_names(pipeline.transformer)
    assert "layers.0.adaLN_modulation.0" in quantized_names(pipeline.transformer)
    assert "TimestepEmbedder uses its weight directly" in caplog.text
    assert predictions(pipeline, "z-image").isfinite().all()


def test_static_scales_cover_every_step_of_every_prompt():
    pipeline, largest = tiny_pipeline("wan-2.2"), {}
    calls = [{"prompt": prompt, **call_options("wan")} for prompt in (PROMPT, "a dog")]

    def note(layer, arguments):
        largest[layer] = max(largest.get(layer, 0), arguments[0].abs().max().item())

    name = "blocks.1.ffn.net.2"
    layers = [model.get_submodule(name) for model in denoisers(pipeline).values()]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    for seed, call in enumerate(calls):
        pipeline(generator=torch.Generator().manual_seed(seed), output_type="latent", **call)
    for hook in hooks:
        hook.remove()
    narrowbit.quantize(pipeline, "int8-static", calibration=iter(calls))
    for model, layer in zip(denoisers(pipeline).values(), layers, strict=True):
        assert model.get_submodule(name).input_scale.item() == pytest.approx(largest[layer] / 127)


def test_calibration_takes_plain_prompts_and_changes_no_weight():
    """A smoothed layer would not take a LoRA that was made for the float model."""
    pipeline, plain = tiny_pipeline("flux"), narrowbit.quantize(tiny_pipeline("flux"), "int8")
    pipeline.default_sample_size = 8
    report = quantize_pipeline(pipeline, "int8", calibration=[PROMPT])
    assert (report.calibration_inputs, report.unreached) == (1, [])
    assert tensors_of(pipeline) == tensors_of(plain)


_ONE_STEP = {"prompt": "x", **call_options("wan"), "num_inference_steps": 1}


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("fp8", {"include": ["text_encodr"]}, "`include` has 'text_encodr'"),
        ("fp8", {"include": ["blocks"]}, "or a sensitive layer, such as"),
        ("fp8", {"include": "vae"}, "needs to be a list"),
        ("fp8", {"include": ["vae"]}, "component `vae` needs a layer to quantize"),
        ("fp8", {"include": ["text_encoder.encoder"]}, "needs the whole of 'text_encoder'"),
        ("fp8", {"skip": ["transformer*"]}, "needs a component to quantize"),
        ("fp8", {"skip": ["transformer_2.blocks"]}, "component `transformer_2` needs a layer"),
        ("fp8", {"skip": ["blokcs"]}, "matches no module"),
        ("fp8", {"attention": "fp4"}, "needs to be 'int8'"),
        ("fp8-static", {}, "needs prompts"),
        ("fp8-static", {"calibration": "self"}, "needs a list of prompts"),
        ("fp8-static", {"calibration": []}, "is empty"),
        ("fp8-static", {"calibration": [3]}, "item 0 is a int"),
        ("fp8-static", {"calibration": [{"promt": "x"}]}, "WanPipeline does not take"),
        ("fp8-static", {"calibration": [_ONE_STEP]}, "no nonzero input to `transformer_2"),
    ],
)
def test_refusal_leaves_the_pipeline_as_it_was(scheme, options, message):
    pipeline = tiny_pipeline("wan-2.2")
    before = tensors_of(pipeline)
    with pytest.raises((TypeError, ValueError), match=message):
        narrowbit.quantize(pipeline, scheme, **options)
    assert tensors_of(pipeline) == before
    assert not hasattr(pipeline.transformer, "hf_quantizer")


def test_a_fault_in_the_last_component_spares_the_first():
    pipeline = tiny_pipeline("wan-2.2")
    pipeline.transformer_2.blocks[1].ffn.net[2].weight.data[0, 0] = float("nan")
    with pytest.raises(
        ValueError, match=r"transformer_2\.blocks\.1\.ffn\.net\.2` holds inf or NaN"
    ):
        narrowbit.quantize(pipeline, "fp8")
    assert not quantized_names(pipeline.transformer)


def test_twice():
    pipeline = narrowbit.quantize(tiny_pipeline("flux"), "fp8")
    with pytest.raises(ValueError, match="is it quantized already"):
        narrowbit.quantize(pipeline, "int8")
