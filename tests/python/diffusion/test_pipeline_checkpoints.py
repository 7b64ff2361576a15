import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import diffusers

import narrowbit
from diffusion.support import calibration_for, predictions, quantized_names, tensors_of
from narrowbit._diffusion import source_kind
from narrowbit._diffusion.checkpoint import saving
from narrowbit._nn import SCHEMES
from tiny_models import relative_error, tiny_model
from tiny_pipelines import FAMILIES, tiny_pipeline

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
CONFIG = "transformer/config.json"
LAYER = "blocks.0.attn1.to_q"


def quantized(family, scheme, **options):
    pipeline, calibration = (
        tiny_pipeline(family, dtype=torch.bfloat16),
        calibration_for(scheme, family),
    )
    return narrowbit.quantize(pipeline, scheme, calibration=calibration, **options)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(file, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "wän"
    narrowbit.save(quantized("wan", "fp8"), folder)
    return folder


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@pytest.mark.parametrize(
    ("family", "scheme", "format"),
    [
        *(("wan", scheme, None) for scheme in SCHEMES),
        *((family, "fp8", None) for family in (*FAMILIES[:3], "wan-2.2")),
        ("flux", "fp8", "quark"),
        ("flux", "int4", "quark"),
    ],
)
def test_round_trip_is_bit_for_bit(family, scheme, format, tmp_path):
    include = None if family == "qwen-image" else ["text_encoder*"]
    pipeline = quantized(family, scheme, include=include)
    narrowbit.save(pipeline, tmp_path / "first", format=format)
    loaded = narrowbit.load(tmp_path / "first")
    assert type(loaded) is type(pipeline)
    assert tensors_of(loaded) == tensors_of(pipeline)
    assert torch.equal(predictions(loaded, family), predictions(pipeline, family))

    usual = "bitsandbytes" if scheme in ("nf4", "fp4") else "compressed-tensors"
    block = json.loads((tmp_path / "first" / CONFIG).read_text())["quantization_config"]
    assert block["quant_method"] == (format or usual)
    narrowbit.save(loaded.transformer, tmp_path / "second")
    assert files_in(tmp_path / "second") == files_in(tmp_path / "first/transformer")


def test_the_files_mean_what_the_format_says(saved):
    tensors = load_file(saved / WEIGHTS)
    weight = tiny_pipeline("wan", dtype=torch.bfloat16).transformer.get_submodule(LAYER).weight
    codes, scales = tensors[f"{LAYER}.weight"], tensors[f"{LAYER}.weight_scale"]
    assert (codes.dtype, scales.shape) == (torch.float8_e4m3fn, (64, 1))
    assert relative_error(codes.float() * scales, weight) < 0.04
    quantization = pytest.importorskip("compressed_tensors.quantization")
    block = json.loads((saved / CONFIG).read_text())["quantization_config"]
    assert "proj_out" in quantization.QuantizationConfig.model_validate(block).ignore


def test_shards_device_and_dtype(device, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_BYTES", 50_000)
    pipeline = narrowbit.quantize(tiny_pipeline("wan").to(device), "fp8")
    narrowbit.save(pipeline, tmp_path / "out")
    assert len([*(tmp_path / "out/transformer").glob("*.safetensors")]) > 2
    loaded = narrowbit.load(tmp_path / "out", device_map=device)
    assert torch.equal(predictions(loaded, "wan"), predictions(pipeline, "wan"))

    dtypes = {"default": torch.bfloat16, "vae": "float32"}
    cast = narrowbit.load(tmp_path / "out", dtype=dtypes, device_map=device)
    models = cast.transformer, cast.text_encoder, cast.vae
    assert [model.dtype for model in models] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert cast.transformer.scale_shift_table.dtype == torch.float32
    scales = (each.transformer.get_submodule(LAYER).weight_scale for each in (cast, pipeline))
    assert torch.equal(*scales)
    assert predictions(cast, "wan").isfinite().all()


def test_a_float_pipeline_loads_as_diffusers_loads_it(tmp_path):
    tiny_pipeline("wan").save_pretrained(tmp_path, variant="ema")
    options = {"dtype": torch.bfloat16, "variant": "ema"}
    theirs = diffusers.WanPipeline.from_pretrained(tmp_path, **options)
    ours = narrowbit.load(tmp_path, **options)
    assert tensors_of(ours) == tensors_of(theirs)
    assert torch.equal(predictions(ours, "wan"), predictions(theirs, "wan"))


def test_an_fp32_denoiser_follows_a_16_bit_text_encoder(tmp_path):
    """As Z-Image is published, with its text encoder's config naming a model with a head."""
    pipeline = tiny_pipeline("z-image", dtype=torch.bfloat16)
    expected = predictions(pipeline, "z-image")
    pipeline.transformer.float()
    pipeline.save_pretrained(tmp_path)
    edit_json(tmp_path / "text_encoder/config.json", architectures=["Qwen3ForCausalLM"])
    assert torch.equal(predictions(narrowbit.load(tmp_path), "z-image"), expected)


def test_components_can_be_given_or_loaded_alone(copied):
    transformer = narrowbit.load(copied, subfolder="transformer")
    assert LAYER in quantized_names(transformer)
    shutil.rmtree(copied / "text_encoder")
    pipeline = narrowbit.load(copied, transformer=transformer, text_encoder=None)
    assert (pipeline.transformer, pipeline.text_encoder) == (transformer, None)


def test_a_hub_id(saved, tmp_path):
    """From a cache of the hub's layout, whose files are links."""
    repository, commit = tmp_path / "models--someone--wan", "0" * 40
    shutil.copytree(saved, repository / "snapshots" / commit, copy_function=os.symlink)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    loaded = narrowbit.load("someone/wan", cache_dir=str(tmp_path), local_files_only=True)
    assert tensors_of(loaded) == tensors_of(narrowbit.load(saved))


def test_which_sources_are_pipelines(saved, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    others = [tmp_path, saved / "transformer", saved / CONFIG, tmp_path / "absent"]
    assert source_kind(saved) == "pipeline"
    assert [*map(source_kind, others)] == [None, "model", None, None]


def test_diffusers_alone_neither_writes_nor_reads_codes_as_floats(saved, tmp_path):
    with pytest.raises(ValueError, match="Unknown quantization type"):
        diffusers.DiffusionPipeline.from_pretrained(saved)
    for pipeline in (quantized("wan", "int8"), narrowbit.load(saved)):
        with pytest.raises(ValueError, match=r"call narrowbit\.save"):
            pipeline.save_pretrained(tmp_path)
        assert not (tmp_path / "transformer").exists()


def test_diffusers_reads_nf4_through_bitsandbytes(tmp_path, monkeypatch):
    functional = pytest.importorskip("bitsandbytes.functional")
    model = quantized("wan", "nf4").transformer
    narrowbit.save(model, tmp_path / "out")
    # diffusers insists on a GPU, which bitsandbytes itself does not need.
    quantizer = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *arguments, **options: None)
    theirs = type(model).from_pretrained(tmp_path / "out", dtype=torch.bfloat16, device_map="cpu")
    for name in quantized_names(model):
        weight = theirs.get_submodule(name).weight
        decoded = functional.dequantize_4bit(weight.data, weight.quant_state).cpu()
        assert relative_error(decoded, model.get_submodule(name).dequantize()) < 0.004


_NAN = torch.full((64,), float("nan"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.weight_scale": None}, "to_q.weight_scale is missing"),
        ({f"{LAYER}.bias": None}, "to_q.bias is missing"),
        ({"proj_out.weight": None}, "proj_out.weight is missing"),
        ({f"{LAYER}.weight_scale": torch.ones(32, 1)}, r"has shape \[32, 1\]"),
        ({f"{LAYER}.weight_scale": -torch.ones(64, 1)}, "not a usable scale"),
        ({f"{LAYER}.weight": torch.ones(64, 64)}, "is F32, but config.json needs F8_E4M3"),
        ({f"{LAYER}.bias": _NAN}, "holds NaN"),
        ({"proj_out.weight_scale": torch.ones(16, 1)}, "is stray"),
    ],
)
def test_damaged_tensors(copied, changes, message):
    edit_tensors(copied / WEIGHTS, changes)
    with pytest.raises(ValueError, match=message):
        narrowbit.load(copied)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (CONFIG, {"quantization_config": None}, "no quantization_config to decode it with"),
        (CONFIG, {"quantization_config": {"quant_method": "torchao"}}, "is not supported"),
        (CONFIG, {"narrowbit_attention": "fp4"}, "needs to be 'int8'"),
        (CONFIG, {"ffn_dim": 128}, "config.json needs"),
        (CONFIG, {"num_layers": "two"}, "describes no model"),
        (CONFIG, {"_class_name": "Other"}, "has no model 'Other'"),
        ("model_index.json", {"_class_name": "Other"}, "has no pipeline 'Other'"),
        ("model_index.json", {"unet": ["diffusers", "UNet2DModel"]}, "'unet', which has no folder"),
    ],
)
def test_damaged_configs(copied, file, changes, message):
    edit_json(copied / file, **changes)
    with pytest.raises(ValueError, match=message):
        narrowbit.load(copied)


@pytest.mark.parametrize("file", [WEIGHTS, "vae/diffusion_pytorch_model.safetensors"])
def test_a_file_cut_short(copied, file):
    (copied / file).write_bytes((copied / file).read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated or damaged"):
        narrowbit.load(copied)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "balanced"}, "needs one device"),
        ({"dtype": torch.int8}, "needs to be float16"),
        ({"dtype": {"unet": torch.float16}}, "no such component"),
        ({"variant": "fp16"}, "no weights of variant"),
        ({"use_safetensors": False}, "only safetensors"),
        ({"quantization_config": narrowbit.NarrowbitConfig("fp8")}, "call narrowbit.quantize"),
        ({"subfolder": "transformer", "num_layers": 1}, "does not take num_layers="),
    ],
)
def test_bad_options(saved, options, message):
    with pytest.raises((OSError, ValueError), match=message):
        narrowbit.load(saved, **options)


def test_replacing_keeps_the_users_files_and_no_stale_weights(tmp_path, monkeypatch):
    target = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(saving, "_SHARD_BYTES", 50_000)
        narrowbit.save(quantized("wan-2.2", "fp8"), target)
    notes = ["notes.txt", "transformer/notes.txt"]
    for name in notes:
        (target / name).write_text("mine")
    pipeline = quantized("wan", "int8")
    with pytest.raises(FileExistsError, match="already exists"):
        narrowbit.save(pipeline, target)
    narrowbit.save(pipeline, target, force=True)
    narrowbit.save(pipeline, tmp_path / "fresh")
    fresh = files_in(tmp_path / "fresh")
    extra = {str(name) for name, data in files_in(target).items() if fresh.get(name) != data}
    assert extra == set(notes)
    with pytest.raises(FileExistsError, match="holds the source model"):
        narrowbit.save(narrowbit.load(target), target, force=True)


def test_a_failed_save_leaves_the_old_folder(copied, monkeypatch):
    before, pipeline = files_in(copied), quantized("wan", "int8")

    def full_disk(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(pipeline.scheduler, "save_pretrained", full_disk)
    with pytest.raises(OSError, match="No space"):
        narrowbit.save(pipeline, copied, force=True)
    assert (files_in(copied), [*copied.parent.iterdir()]) == (before, [copied])


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match="no quantized layer"):
        narrowbit.save(tiny_pipeline("wan"), tmp_path / "out")
    model = quantized("wan", "nf4").transformer
    with pytest.raises(ValueError, match="needs to be bitsandbytes"):
        narrowbit.save(model, tmp_path / "out", format="quark")
    model.proj_out.bias.data[0] = float("nan")
    with pytest.raises(ValueError, match=r"proj_out\.bias holds NaN"):
        narrowbit.save(model, tmp_path / "out")
    model.__class__ = type("Mine", (type(model),), {})
    with pytest.raises(TypeError, match="Mine is quantized, but is not a model of diffusers"):
        narrowbit.save(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_force_spares_a_float_pipeline_and_its_components(tmp_path):
    tiny_pipeline("wan").save_pretrained(tmp_path / "float")
    before, pipeline = files_in(tmp_path), quantized("wan", "int8")
    for target in ("float", "float/transformer"):
        with pytest.raises(FileExistsError, match="holds no quantized model"):
            narrowbit.save(pipeline, tmp_path / target, force=True)
    assert files_in(tmp_path) == before
