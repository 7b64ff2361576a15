import json
import shutil

import numpy as np
import pytest
import torch

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import diffusers
from PIL import Image
from safetensors.torch import save_file

import narrowbit
from diffusion.support import quantized_names, tensors_of
from narrowbit._bench import flux, timing
from tiny_pipelines import PROMPT, call_options, tiny_pipeline


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Float pipelines, which tests must not change."""
    root = tmp_path_factory.mktemp("pipelines")
    for family in ("flux", "wan-2.2"):
        tiny_pipeline(family, dtype=torch.bfloat16).save_pretrained(root / family)
    mixed = tiny_pipeline("z-image", dtype=torch.bfloat16)
    mixed.transformer.float()
    mixed.save_pretrained(root / "z-image")
    return root


@pytest.fixture
def fp8(run, folders, tmp_path):
    assert run("quantize", folders / "flux", "--scheme", "fp8", "-o", tmp_path / "fp8").status == 0
    return tmp_path / "fp8"


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("flux", "fp8", {"include": ["text_encoder_2", "norm1.linear"], "skip": ["ff", "*.o"]}),
        ("wan-2.2", "nf4", {"skip": ["transformer"]}),
        ("wan-2.2", "int8-weight", {}),
        ("z-image", "int4", {"include": ["text_encoder"]}),
    ],
)
def test_streaming_gives_what_quantizing_in_memory_does(
    run, folders, family, scheme, options, device, tmp_path
):
    flags = [word for flag, names in options.items() for n in names for word in (f"--{flag}", n)]
    flags += ["--scheme", scheme, "--device", device, "--attention", "int8", "--json"]
    outcome = run("quantize", folders / family, "-o", tmp_path / "out", *flags)
    assert outcome.status == 0, outcome.err
    pipeline = narrowbit.quantize(narrowbit.load(folders / family), scheme, **options)
    assert tensors_of(narrowbit.load(tmp_path / "out")) == tensors_of(pipeline)

    report, name = json.loads(outcome.out), "transformer_2" if "wan" in family else "transformer"
    assert report["streamed"]
    assert report["saved_bytes"] < report["source_bytes"]
    assert json.loads((tmp_path / "out" / name / "config.json").read_text())["narrowbit_attention"]
    inspected = json.loads(run("inspect", tmp_path / "out", "--json").out)
    assert inspected["problems"] == []
    assert inspected["quantized_weights"] == report["quantized_weights"]
    assert inspected["weights"] == report["total_weights"]
    model = getattr(pipeline, name)
    layers = map(model.get_submodule, quantized_names(model))
    expected = sum(layer.in_features * layer.out_features for layer in layers)
    for shares in (report["components"], inspected["components"]):
        assert shares[name]["quantized_weights"] == expected


def test_shares_are_printed_and_only_needed_files_copied(run, folders, tmp_path):
    source = shutil.copytree(folders / "wan-2.2", tmp_path / "source")
    for name in ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors"):
        (source / "vae" / name).write_text("another form")
    outcome = run("quantize", source, "--scheme", "fp8", "-o", tmp_path / "out")
    lines = ["  transformer_2: 159,568 weights, 71.9% quantized", "weights, all float"]
    inspected = run("inspect", tmp_path / "out")
    assert all(line in text for line in lines for text in (outcome.out, inspected.out))
    assert "fp8: 20 layer(s)" in inspected.out
    assert inspected.out.endswith("No problem found\n")
    copied = {file.name: file.read_bytes() for file in (tmp_path / "out/vae").iterdir()}
    assert copied == {file.name: file.read_bytes() for file in (folders / "wan-2.2/vae").iterdir()}


def test_an_early_pipeline_without_subfolders_and_with_old_names(run, tmp_path):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    pipeline, source = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()), tmp_path / "old"
    for part in (pipeline, unet, pipeline.scheduler):
        part.save_config(source)
    state = {key.replace("to_q", "query"): tensor for key, tensor in unet.state_dict().items()}
    save_file(state, source / "diffusion_pytorch_model.safetensors")
    assert tensors_of(narrowbit.load(source)) == tensors_of(pipeline)
    assert run("quantize", source, "--scheme", "int8", "-o", tmp_path / "out").status == 0
    narrowbit.quantize(pipeline, "int8")
    assert tensors_of(narrowbit.load(tmp_path / "out")) == tensors_of(pipeline)
    assert [file.name for file in (tmp_path / "out/scheduler").iterdir()] == [
        "scheduler_config.json"
    ]


def test_one_model_of_a_pipeline(run, folders, fp8, tmp_path):
    outcome = run("quantize", folders / "flux/transformer", "--scheme", "fp8", "-o", tmp_path / "t")
    assert outcome.status == 0
    for file in (fp8 / "transformer").iterdir():
        assert (tmp_path / "t" / file.name).read_bytes() == file.read_bytes()
    assert "FluxTransformer2DModel in bfloat16" in run("inspect", tmp_path / "t").out
    assert "only one model" in run("generate", tmp_path / "t", "x", "-o", "x.png").refusal()


def test_calibration_on_a_file_of_calls(run, folders, device, tmp_path):
    calls = [{"prompt": prompt, **call_options("flux")} for prompt in (PROMPT, "a dög")]
    (tmp_path / "calls.jsonl").write_text("\n\n".join(map(json.dumps, calls)))
    flags = "--scheme", "fp8-static", "--calibration", tmp_path / "calls.jsonl", "--device", device
    outcome = run("quantize", folders / "flux", "-o", tmp_path / "out", *flags)
    assert "Calibrated on 2 input(s)" in outcome.out
    pipeline = narrowbit.load(folders / "flux", device_map=device)
    narrowbit.quantize(pipeline, "fp8-static", calibration=calls)
    assert tensors_of(narrowbit.load(tmp_path / "out")) == tensors_of(pipeline)


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("flux", "--scheme fp8-static", "needs --calibration FILE"),
        ("flux", "--scheme fp8 --calibration self", "needs --calibration FILE"),
        ("flux", "--scheme fp8 --calibration broken.jsonl", "line 2 is not valid JSON"),
        ("flux", "--scheme fp8 --include text_encoder_3", "--include has 'text_encoder_3'"),
        ("flux/transformer", "--scheme int8-static", "without its pipeline"),
        ("flux/text_encoder", "--scheme fp8 --include vae", "--include is for diffusion models"),
    ],
)
def test_quantize_refuses(run, folders, source, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jsonl").write_text('{"prompt": "x"}\na prompt')
    assert cause in run("quantize", folders / source, "-o", "out", *arguments.split()).refusal()
    assert [file.name for file in tmp_path.iterdir()] == ["broken.jsonl"]


def test_nothing_is_written_that_would_not_load(run, tmp_path):
    pipeline = tiny_pipeline("wan")
    pipeline.transformer.proj_out.bias.data[0] = float("inf")
    pipeline.save_pretrained(tmp_path / "source")
    outcome = run("quantize", tmp_path / "source", "--scheme", "fp8", "-o", tmp_path / "out")
    assert outcome.status == 2
    assert "proj_out.bias holds NaN or infinity" in outcome.err
    assert [file.name for file in tmp_path.iterdir()] == ["source"]


def test_inspect_lists_each_components_problem(run, fp8, tmp_path):
    assert (
        "quantized already"
        in run("quantize", fp8, "--scheme", "int8", "-o", tmp_path / "x").refusal()
    )
    for file in ("transformer/diffusion_pytorch_model", "text_encoder/model"):
        (fp8 / f"{file}.safetensors").write_bytes(b"cut")
    outcome = run("inspect", fp8)
    assert outcome.status == 2
    assert outcome.out.count("is truncated or damaged") == 2


def test_generate_draws_what_the_pipeline_does(run, fp8, device, tmp_path):
    flags = f"--size 48x32 --steps 2 --seed 7 --option max_sequence_length=32 --device {device}"
    outcome = run("generate", fp8, PROMPT, "-o", tmp_path / "cup.png", *flags.split())
    assert outcome.status == 0, outcome.err
    options = call_options("flux") | {"width": 48, "generator": torch.Generator().manual_seed(7)}
    [expected] = narrowbit.optimize(narrowbit.load(fp8, device_map=device))(
        PROMPT, **options
    ).images
    assert np.array_equal(Image.open(tmp_path / "cup.png"), expected)


def test_generate_names_a_broken_tokenizer(run, fp8, tmp_path):
    (fp8 / "tokenizer/tokenizer.json").write_text("{}")
    outcome = run("generate", fp8, PROMPT, "-o", tmp_path / "cup.png")
    assert outcome.status == 2
    assert "fp8 does not load" in outcome.err.splitlines()[-1]


def test_generate_writes_a_clip(run, folders, tmp_path):
    flags = "--size 32x16 --steps 2 --frames 5 --dtype fp32 --device cpu"
    outcome = run("generate", folders / "wan-2.2", PROMPT, "-o", tmp_path / "a.gif", *flags.split())
    assert outcome.status == 0, outcome.err
    with Image.open(tmp_path / "a.gif") as clip:
        assert (clip.size, clip.n_frames) == ((32, 16), 5)


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("flux", "", "-o FILE must say"),
        ("flux", "-o a.mp4", "to hold a picture"),
        ("wan-2.2", "-o a.png", "to hold a clip"),
        ("flux", "-o absent/a.png", "does not exist"),
        ("flux", "-o a.png --size 64", "--size is '64'"),
        ("flux", "-o a.png --steps 0", "--steps is 0"),
        ("flux", "-o a.png --frames 5", "has no such setting"),
        ("flux", "-o a.png --seed -1", "seed is -1"),
        ("flux", "-o a.png --option strenth=1", "has no option 'strenth'"),
        ("flux", "-o a.png --temperature 0", "--temperature is for language models"),
        ("absent/flux", "-o a.png", "does not exist"),
        ("flux/text_encoder", "--steps 0", "--steps is for pipelines"),
    ],
)
def test_generate_refuses(run, folders, source, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = run("generate", folders / source, PROMPT, *arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err.splitlines()[-1]
    assert not any(tmp_path.iterdir())


def test_bench_flux(run, device, monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(flux, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(flux.gc, "collect", lambda: 0)  # which is slow with so much imported
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")
    config = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    for size in ("SMALL", "FLUX_1_DEV"):
        monkeypatch.setattr(flux, size, flux.Size("tiny", 64, 16, config))
    compiled = []  # really compiling would take a minute
    monkeypatch.setattr(torch, "compile", lambda call, **_: compiled.append(call) or call)

    def rows(*arguments):
        outcome = run("bench", "flux", *arguments, "--device", device, "--json")
        return json.loads(outcome.out)["tables"][0]["rows"]

    plain, *ours = rows("--scheme", "fp8", "int8", "--compiled", "no")
    names = ["fp8", "fp8, int8 attention", "int8", "int8, int8 attention"]
    assert [row["model"] for row in ours[::2]] == names
    assert [row["model"] for row in ours[1::2]] == [f"{name}, optimized" for name in names]
    assert all(row["weights GB"] < plain["weights GB"] for row in ours)
    assert all(0 < row["relative error"] < 0.05 for row in ours)
    assert all(0 < row["against unoptimized"] < 0.05 for row in ours[1::2])
    assert len({row["relative error"] for row in ours[::2]}) == 4
    baselines = rows("--compiled", "only")
    assert [row["model"] for row in baselines[1:]] == [f"{plain['model']}, compiled blocks"]
    assert len(compiled) == 2
    assert max(row["x faster"] for row in baselines) == 1
    assert "calibrates nothing" in run("bench", "flux", "--scheme", "fp8-static").refusal()


def test_force_does_not_replace_a_component_of_the_source(run, tmp_path):
    tiny_pipeline("wan").save_pretrained(tmp_path)
    arguments = "quantize", tmp_path, "--scheme", "fp8", "--force", "-o"
    assert "holds the source" in run(*arguments, tmp_path / "transformer").refusal()
    assert [run(*arguments, tmp_path / "fp8").status for _ in range(2)] == [0, 0]


def test_an_adapter_of_a_text_encoder_is_kept_or_refused(run, folders, tmp_path):
    peft = pytest.importorskip("peft", reason="needs the peft package")
    source = shutil.copytree(folders / "flux", tmp_path / "tuned")
    encoder = source / "text_encoder"
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(narrowbit.load(encoder), lora).save_pretrained(encoder)
    command = "quantize", source, "--scheme", "fp8", "-o", tmp_path / "out"
    assert "holds a PEFT adapter" in run(*command, "--include", "text_encoder").refusal()
    assert run(*command).status == 0
    name = "text_encoder/adapter_model.safetensors"
    assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()
