"""Each fused block against diffusers' own, with each of its optional arguments."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("diffusers", reason="needs the diffusion extra")

from diffusers.models import attention_dispatch

import narrowbit
from narrowbit._attention.diffusion import switch
from narrowbit._nn import SCHEMES
from narrowbit._optimize.block import fused_forward
from optimize.diffusion_blocks import KINDS, FusedCalls, flat, keywords_for, make_block, original
from tiny_models import relative_error


@pytest.fixture
def calls(monkeypatch):
    return FusedCalls(monkeypatch)


def assert_agrees(calls, model, keywords):
    """For fp32, in which a wrong detail stands far above the roundings."""
    output = calls.run(narrowbit.optimize(model), keywords, fused=True)
    assert relative_error(output, original(model, keywords)) < 1e-5


def quantize_wide_layers(model, scheme):
    for name, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear and not any(part in name for part in ("norm", "mod")):
            scale = 6 / SCHEMES[scheme].max_code if "static" in scheme else None
            quantized = narrowbit.QuantizedLinear.from_float(layer, scheme, input_scale=scale)
            model.set_submodule(name, quantized)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("z-image", {"modulation": False, "qk_norm": False}),
        ("wan", {"cross_attn_norm": False}),
    ],
)
def test_fp32(kind, options, device, calls):
    model = make_block(kind, device=device, **options)
    assert_agrees(calls, model, keywords_for(kind, model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(None, torch.float16), *((scheme, torch.bfloat16) for scheme in (None, *SCHEMES))],
    ids=str,
)
def test_fusing_adds_no_error(kind, scheme, dtype, device, calls):
    model = make_block(kind, device=device, dtype=dtype)
    keywords = keywords_for(kind, model)
    as_fp32 = {k: v.float() if getattr(v, "dtype", 0) == dtype else v for k, v in keywords.items()}
    exact = original(model.float(), as_fp32)
    model.to(dtype)
    if scheme:
        quantize_wide_layers(model, scheme)
    unfused = relative_error(original(model, keywords), exact)
    output = calls.run(narrowbit.optimize(model), keywords, fused=True)
    assert output.dtype == dtype
    assert relative_error(output, exact) < 1.1 * unfused
    assert fused_forward(model[0]).form().verify(model[0]) < 0.6


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("attention", ["float", "int8"])
def test_the_kernels_of_real_sizes(kind, attention, cuda, calls, monkeypatch):
    heads = 10 if kind == "z-image" else 24
    model = make_block(kind, heads=heads, head_size=128, device=cuda, dtype=torch.bfloat16)
    keywords = keywords_for(kind, model, batch=1, tokens=1024, text=77)
    unquantized = original(model, keywords)
    quantize_wide_layers(model, "fp8")
    if attention == "int8":
        monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", "int8")
        switch(model)
    unfused = relative_error(original(model, keywords), unquantized)
    output = calls.run(narrowbit.optimize(model), keywords, fused=True)
    assert relative_error(output, unquantized) < 1.1 * unfused


@pytest.mark.parametrize("kind", KINDS[:4])
def test_masks(kind, device, calls):
    model = make_block(kind, device=device)
    keywords = keywords_for(kind, model)
    unmasked = original(model, keywords)
    length = {"qwen-image": 7, "z-image": 21}.get(kind, 28)
    mask = torch.arange(length, device=device) < torch.tensor([[3], [6]], device=device)
    keywords |= {
        "qwen-image": {"encoder_hidden_states_mask": mask},
        "z-image": {"attn_mask": mask},
    }.get(kind, {"joint_attention_kwargs": {"attention_mask": mask}})
    assert relative_error(original(model, keywords), unmasked) > 1e-3
    assert_agrees(calls, model, keywords)


def test_two_timesteps_in_qwen_image(device, calls):
    model = make_block("qwen-image", device=device, zero_cond_t=True)
    more = {"temb": torch.randn(4, 64), "modulate_index": torch.randint(2, (2, 21))}
    more = {name: tensor.to(device) for name, tensor in more.items()}
    assert_agrees(calls, model, keywords_for("qwen-image", model) | more)


def test_two_timesteps_in_z_image(device, calls):
    model = make_block("z-image", device=device)
    keywords = keywords_for("z-image", model)
    keywords["adaln_noisy"] = noisy = keywords.pop("adaln_input")
    keywords["adaln_clean"] = torch.randn_like(noisy)
    assert_agrees(calls, model, keywords | {"noise_mask": torch.randint(2, (2, 21), device=device)})


def test_wan_with_an_image_and_a_timestep_for_each_token(device, calls):
    model = make_block("wan", device=device, added_kv_proj_dim=64)
    keywords = keywords_for("wan", model, text=512 + 5)
    assert_agrees(calls, model, keywords | {"temb": torch.randn(2, 21, 6, 64, device=device)})


@pytest.mark.parametrize("layout", ["transposed", "offset", "adjacent", "swapped"])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_any_layout_of_the_streams(kind, layout, device, calls):
    model = make_block(kind, device=device)
    both = {
        "transposed": torch.randn(2, 64, 28, device=device).mT,
        "offset": torch.randn(2, 28, 65, device=device)[..., 1:],
    }.get(layout, torch.randn(2, 30, 64, device=device)[:, 2:])
    text, image = both.split([21, 7], 1)[::-1] if layout == "swapped" else both.split([7, 21], 1)
    streams, before = {"hidden_states": image, "encoder_hidden_states": text}, both.clone()
    assert_agrees(calls, model, keywords_for(kind, model) | streams)
    assert torch.equal(both, before)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_fp16_overflows_as_in_the_original(kind, device, calls):
    model = narrowbit.optimize(make_block(kind, device=device, dtype=torch.float16))
    keywords = keywords_for(kind, model)
    keywords["encoder_hidden_states"][0, 0] = torch.finfo(torch.float16).max
    for name, parameter in model.named_parameters():
        if name.endswith(("net.2.bias", "proj_out.bias")):
            parameter.fill_(2000)
    assert calls.run(model, keywords, fused=True).isfinite().all()


@pytest.mark.parametrize(
    "change",
    [
        lambda keywords: {"joint_attention_kwargs": {"ip_adapter_masks": None}},
        lambda keywords: {"image_rotary_emb": [t.double() for t in keywords["image_rotary_emb"]]},
        lambda keywords: {"image_rotary_emb": [t[:1] for t in keywords["image_rotary_emb"]]},
    ],
)
def test_other_arguments_go_to_the_original(change, calls):
    model = narrowbit.optimize(make_block("flux single"))
    keywords = keywords_for("flux single", model)
    keywords |= change(keywords)
    assert torch.equal(calls.run(model, keywords, fused=False), original(model, keywords))


@pytest.mark.parametrize("kind", KINDS)
def test_the_attention_back_end_stays_in_force(kind, calls, monkeypatch):
    model = narrowbit.optimize(make_block(kind))
    keywords = keywords_for(kind, model)
    native, name = original(model, keywords), attention_dispatch.AttentionBackendName.FLEX
    backends = attention_dispatch._AttentionBackendRegistry._backends
    monkeypatch.setitem(backends, name, lambda query, **_: query.contiguous())
    for module in model.modules():
        if hasattr(module, "processor"):
            module.processor._attention_backend = name
    assert relative_error(original(model, keywords), native) > 0.01
    assert_agrees(calls, model, keywords)


class Passes(TorchDispatchMode):
    """The operations that write at least `size` elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        name = operation.overloadpacket.__name__
        is_large = isinstance(result, torch.Tensor) and result.numel() >= self.size
        moves_nothing = operation.is_view or "empty" in name or name == "_unsafe_view"
        if operation.namespace == "narrowbit" or "attention" in name:
            self.names.append("attention" if "attention" in name else name)
        elif is_large and not moves_nothing:
            self.names.append(str(operation))
        return result


_START = "normalize scaled_matmul rotate_heads "
_MIDDLE = "quantize_rows scaled_matmul normalize scaled_matmul "
_END = "activate scaled_matmul "
_PASSES = {
    "flux single": _START + "attention " + _END,
    "flux double": 2 * _START + "attention " + 2 * (_MIDDLE + _END),
}


@pytest.mark.parametrize("kind", _PASSES)
def test_flux_makes_no_other_pass_over_its_streams(kind):
    model = make_block(kind, dtype=torch.bfloat16)
    quantize_wide_layers(model, "fp8")
    keywords = keywords_for(kind, narrowbit.optimize(model), batch=1, text=16)
    text, image = model[0](**keywords)
    with Passes(text.numel()) as passes:
        model[0](**keywords | {"hidden_states": image, "encoder_hidden_states": text})
    assert passes.names == _PASSES[kind].split()


def test_capture_in_a_cuda_graph(cuda):
    model = narrowbit.optimize(make_block("flux single", device=cuda))
    keywords = keywords_for("flux single", model)
    original(model, keywords)
    for is_stale in (False, True):
        if is_stale:
            model.cpu().to(cuda)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = flat(model[0](**keywords))
        keywords["hidden_states"].normal_()
        expected = original(model, keywords)
        graph.replay()
        assert relative_error(output, expected) < 1e-5
