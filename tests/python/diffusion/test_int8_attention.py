import copy
import pickle

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

pytest.importorskip("diffusers", reason="needs the diffusion extra")

import diffusers

import narrowbit
from diffusion.support import predictions
from narrowbit import ops
from narrowbit._attention.models import attention_blocks, switch
from narrowbit._diffusion.quantizing import Parts
from tiny_models import relative_error
from tiny_pipelines import FAMILIES, tiny_pipeline


@pytest.fixture
def kernel_masks(monkeypatch):
    """The mask of each call of the 8-bit kernel, which is made to run at any size."""
    masks, kernel = [], ops.attention

    def counted(query, key, value, mask, **options):
        masks.append(mask)
        out = kernel(query, key, value, mask, **options)
        exact = scaled_dot_product_attention(query, key, value, mask, scale=options["scale"])
        assert relative_error(out, exact) < 0.06
        return out

    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")
    monkeypatch.setattr(ops, "attention", counted)
    return masks


def pixart(**options):
    """Its processors call PyTorch directly, with an additive mask."""
    torch.manual_seed(0)
    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=1,
        cross_attention_dim=32,
        caption_channels=32,
        sample_size=8,
    )
    return narrowbit.quantize(model.eval(), "int8-weight", **options)


def run_pixart(model, captions=None, length=6):
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, 4, 8, 8, generator=generator)
    captions = torch.randn(1, 10, 32, generator=generator) if captions is None else captions
    mask = (torch.arange(captions.shape[1]) < length).long()[None]
    with torch.no_grad():
        return model(latents, captions, torch.tensor([5]), encoder_attention_mask=mask).sample


@pytest.mark.parametrize("family", FAMILIES)
def test_every_attention_of_this_model_and_no_other(family, device, kernel_masks):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    plain, ours = (
        narrowbit.quantize(tiny_pipeline(family, dtype=dtype), "int8-weight", attention=choice)
        for choice in (None, "int8")
    )
    # Prompts of different lengths, for which Qwen-Image and Z-Image need masks.
    options = {"prompt": ["a", "a much longer prompt " * 2]}
    if family == "z-image":
        options["max_sequence_length"] = 64
    reference = predictions(plain.to(device), family, **options)
    assert not kernel_masks

    calls = []
    for module in ours.transformer.modules():
        if hasattr(module, "processor"):
            module.register_forward_hook(lambda *_: calls.append(1))
    assert 0 < relative_error(predictions(ours.to(device), family, **options), reference) < 0.1
    assert len(kernel_masks) == len(calls) > 0
    if "image" in family:
        assert any(mask is not None and not mask.all() for mask in kernel_masks)


def test_masked_tokens_count_for_nothing(kernel_masks):
    model, captions = pixart(attention="int8"), torch.randn(1, 10, 32)
    masked = run_pixart(model, captions)
    assert len(kernel_masks) == 2
    reference = run_pixart(pixart(), captions[:, :6])
    assert 10 * relative_error(masked, reference) < relative_error(
        run_pixart(model, captions, 10), reference
    )


def test_kept_in_the_checkpoint_and_in_copies(kernel_masks, tmp_path):
    model = pixart(attention="int8")
    expected = run_pixart(model)
    narrowbit.save(model, tmp_path / "ours")
    narrowbit.save(narrowbit.load(tmp_path / "ours"), tmp_path / "again")
    narrowbit.save(pixart(), tmp_path / "plain")
    loaded = narrowbit.load(tmp_path / "again")
    loaded.set_attn_processor(diffusers.models.attention_processor.AttnProcessor2_0())
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        kernel_masks.clear()
        assert torch.equal(run_pixart(twin), expected)
        assert len(kernel_masks) == 2
    kernel_masks.clear()
    run_pixart(narrowbit.load(tmp_path / "plain"))
    assert not kernel_masks


def test_an_interrupt_leaves_pytorchs_attention_alone(kernel_masks):
    model = pixart(attention="int8")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    model.transformer_blocks[0].attn1.to_q.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_pixart(model)
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 16))
    assert not kernel_masks


def test_compiles_to_one_graph_with_the_kernel_in_it(monkeypatch):
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")
    module = pixart(attention="int8").transformer_blocks[0].attn1
    tokens, graphs = torch.randn(1, 16, 32), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    with torch.no_grad():
        assert torch.equal(
            torch.compile(module, backend=backend, fullgraph=True)(tokens), module(tokens)
        )
    assert "narrowbit.attention" in graphs[0]


def test_a_model_that_never_calls_pytorchs_attention_is_refused():
    pipeline = tiny_pipeline("wan")
    pipeline.transformer.set_attn_processor(diffusers.models.attention_processor.AttnProcessor())
    with pytest.raises(ValueError, match="no attention processor that calls PyTorch's"):
        narrowbit.quantize(pipeline, "fp8", attention="int8")


@pytest.mark.parametrize("family", FAMILIES)
def test_single_modules_also_when_fused(family, kernel_masks):
    pipeline = narrowbit.quantize(tiny_pipeline(family), "int8-weight")
    parts = Parts({"transformer": pipeline.transformer, "text_encoder": pipeline.text_encoder})
    blocks, calls, hooks = attention_blocks(parts), [], []
    assert len(blocks) == sum(hasattr(module, "processor") for module in parts.modules()) > 1
    chosen = list(blocks)[1::2]
    switch(parts, chosen)
    for name, module in blocks.items():
        hooks += [
            module.register_forward_pre_hook(lambda *_: kernel_masks.clear()),
            module.register_forward_hook(lambda *_, n=name: calls.extend(n for _ in kernel_masks)),
        ]
    predictions(pipeline, family)
    assert set(calls) == set(chosen)

    for hook in hooks:
        hook.remove()
    narrowbit.optimize(pipeline)
    kernel_masks.clear()
    predictions(pipeline, family)
    assert len(kernel_masks) == len(calls)


def test_single_modules_are_kept_in_the_checkpoint(kernel_masks, tmp_path):
    pipeline = narrowbit.quantize(tiny_pipeline("wan"), "int8-weight")
    switch(pipeline.transformer, ["blocks.0.attn2"])
    expected, count = predictions(pipeline, "wan"), len(kernel_masks)
    narrowbit.save(pipeline, tmp_path / "out")
    for twin in (narrowbit.load(tmp_path / "out"), copy.deepcopy(pipeline)):
        kernel_masks.clear()
        assert torch.equal(predictions(twin, "wan"), expected)
        assert len(kernel_masks) == count > 0

    file = tmp_path / "out/transformer/config.json"
    file.write_text(file.read_text().replace("blocks.0.attn2", "blocks.9.attn2"))
    with pytest.raises(ValueError, match=r"config\.json: .*'blocks\.9\.attn2' is not an attention"):
        narrowbit.load(tmp_path / "out")
