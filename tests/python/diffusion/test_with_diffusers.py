"""Offloading, moving, LoRA and fusing, through diffusers' own functions."""

import accelerate
import pytest
import torch

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import narrowbit
from diffusion.support import predictions, quantized_names, tensors_of
from tiny_models import error_limit, relative_error
from tiny_pipelines import FAMILIES, tiny_pipeline


def group_offload(pipeline, device, **options):
    pipeline.enable_group_offload(torch.device(device), **options)


def sequential_offload(pipeline, device, folder):
    if device == "cuda":
        pipeline.enable_sequential_cpu_offload(device=device)
    else:  # that would name the device "cpu:0", on which accelerate cannot run even a float model
        accelerate.cpu_offload(pipeline.transformer, torch.device(device), offload_buffers=True)


_OFFLOADS = {
    "model": lambda pipeline, device, folder: pipeline.enable_model_cpu_offload(device=device),
    "sequential": sequential_offload,
    "leaves": lambda pipeline, device, _: group_offload(
        pipeline, device, offload_type="leaf_level"
    ),
    "blocks": lambda pipeline, device, _: group_offload(pipeline, device, num_blocks_per_group=1),
    "disk": lambda pipeline, device, folder: pipeline.transformer.enable_group_offload(
        torch.device(device), num_blocks_per_group=1, offload_to_disk_path=str(folder)
    ),
}


def quantized(family, scheme, **options):
    return narrowbit.quantize(tiny_pipeline(family, dtype=torch.bfloat16), scheme, **options)


@pytest.mark.parametrize("offload", _OFFLOADS)
@pytest.mark.parametrize(("family", "scheme"), [("flux", "fp8"), ("flux", "nf4"), ("wan", "int4")])
def test_offloading_changes_no_bit(family, scheme, offload, device, tmp_path):
    expected = predictions(quantized(family, scheme, attention="int8").to(device), family)
    pipeline = quantized(family, scheme, attention="int8")
    if offload == "disk":
        pipeline.to(device)
    _OFFLOADS[offload](pipeline, device, tmp_path)
    for _ in range(2):
        assert torch.equal(predictions(pipeline, family), expected)
    places = {tensor.device.type for tensor in pipeline.transformer.parameters()}
    assert "meta" in places if offload == "sequential" else places == {"cpu"}


def test_group_offloading_on_a_stream(cuda):
    expected = predictions(quantized("flux", "fp8").to(cuda), "flux")
    pipeline = quantized("flux", "fp8")
    group_offload(pipeline, cuda, offload_type="leaf_level", use_stream=True)
    for _ in range(3):  # the first call only finds the order in which to prefetch
        assert torch.equal(predictions(pipeline, "flux"), expected)


def test_quantizing_under_model_offload(device):
    expected = predictions(quantized("flux", "fp8").to(device), "flux")
    pipeline = tiny_pipeline("flux", dtype=torch.bfloat16)
    pipeline.enable_model_cpu_offload(device=device)
    assert torch.equal(predictions(narrowbit.quantize(pipeline, "fp8"), "flux"), expected)


@pytest.mark.parametrize("offload", ["sequential", "blocks", "disk"])
def test_layers_that_are_elsewhere_are_neither_quantized_nor_saved(offload, tmp_path):
    plain, ours = tiny_pipeline("flux"), quantized("flux", "fp8")
    for index, pipeline in enumerate((plain, ours)):
        _OFFLOADS[offload](pipeline, "cpu", tmp_path / str(index))
    with pytest.raises(ValueError, match="offloaded"):
        narrowbit.quantize(plain, "fp8")
    with pytest.raises(ValueError, match="offloaded"):
        narrowbit.save(ours, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_saving_once_the_offloading_is_removed(tmp_path):
    pipeline = quantized("flux", "fp8")
    before = tensors_of(pipeline)
    pipeline.enable_sequential_cpu_offload(device="cpu")
    pipeline.remove_all_hooks()
    narrowbit.save(pipeline, tmp_path / "out")
    assert tensors_of(narrowbit.load(tmp_path / "out")) == before


def test_moving_and_casting_keep_the_codes_and_scales(device):
    pipeline = narrowbit.quantize(tiny_pipeline("flux"), "fp8")
    before, reference = tensors_of(pipeline), predictions(pipeline, "flux")
    assert relative_error(predictions(pipeline.to(device), "flux"), reference) < 0.03
    after = tensors_of(pipeline.to(device, torch.bfloat16))
    for name in quantized_names(pipeline.transformer):
        for key in (f"transformer.{name}.weight", f"transformer.{name}.weight_scale"):
            assert after[key] == before[key]
    assert predictions(pipeline, "flux").isfinite().all()


def random_lora(model):
    """For every attention and the first input layer, so for float layers too."""
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, layer in model.named_modules():
        if name.endswith(("to_q", "to_v", "to_out.0", "x_embedder")) and hasattr(layer, "weight"):
            shapes = {"A": (4, layer.in_features), "B": (layer.out_features, 4)}
            for side, shape in shapes.items():
                values = 0.25 * torch.randn(shape, generator=generator)
                tensors[f"transformer.{name}.lora_{side}.weight"] = values
    return tensors


@pytest.mark.parametrize(
    ("family", "scheme"),
    [*((family, "fp8") for family in FAMILIES), ("flux", "nf4"), ("flux", "int4"), ("wan", "nf4")],
)
def test_lora_does_what_it_does_to_the_float_model(family, scheme, device):
    pytest.importorskip("peft")
    plain, ours = tiny_pipeline(family).to(device), tiny_pipeline(family).to(device)
    lora = random_lora(plain.transformer)
    without = predictions(narrowbit.quantize(ours, scheme), family)
    for pipeline in (plain, ours):
        pipeline.load_lora_weights(dict(lora))
    reference = predictions(plain, family)
    error = relative_error(predictions(ours, family), reference)
    assert error < error_limit(scheme, int8=0.03, fp8=0.06)
    assert error < relative_error(without, reference) / 2
    ours.unload_lora_weights()
    assert torch.equal(predictions(ours, family), without)


def test_a_lora_of_another_shape_is_refused():
    pytest.importorskip("peft")
    pipeline, name = quantized("flux", "nf4"), "transformer.transformer_blocks.0.attn.to_q"
    lora = {f"{name}.lora_A.weight": torch.ones(4, 128), f"{name}.lora_B.weight": torch.ones(64, 4)}
    with pytest.raises(RuntimeError, match="size mismatch"):
        pipeline.load_lora_weights(lora)


def test_a_lora_is_fused_before_quantizing_or_saving(tmp_path):
    pytest.importorskip("peft")
    pipeline = tiny_pipeline("flux")
    lora = random_lora(pipeline.transformer)
    pipeline.load_lora_weights(dict(lora))
    reference = predictions(pipeline, "flux")
    with pytest.raises(ValueError, match="has LoRA adapters"):
        narrowbit.quantize(pipeline, "int8")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    narrowbit.save(narrowbit.quantize(pipeline, "int8"), tmp_path / "fused")
    assert relative_error(predictions(narrowbit.load(tmp_path / "fused"), "flux"), reference) < 0.03
    pipeline.load_lora_weights(dict(lora))
    with pytest.raises(ValueError, match="has LoRA adapters"):
        narrowbit.save(pipeline, tmp_path / "adapted")


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_projections_are_fused_before_quantizing(family, tmp_path):
    pipeline = narrowbit.quantize(tiny_pipeline(family), "fp8")
    reference = predictions(pipeline, family)
    with pytest.raises(ValueError, match="cannot be fused"):
        pipeline.transformer.fuse_qkv_projections()
    assert torch.equal(predictions(pipeline, family), reference)

    fused = tiny_pipeline(family)
    fused.transformer.fuse_qkv_projections()
    assert relative_error(predictions(narrowbit.quantize(fused, "fp8"), family), reference) < 0.01
    with pytest.raises(ValueError, match="is not what its config describes"):
        narrowbit.save(fused, tmp_path / "out")
    assert not any(tmp_path.iterdir())
