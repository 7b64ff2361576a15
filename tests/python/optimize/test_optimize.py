"""The entry, the report, verification, and an optimized block whose state changes."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

pytest.importorskip("diffusers", reason="needs the diffusion extra")

from diffusers.models.transformers import transformer_flux

import narrowbit
from narrowbit import ops
from narrowbit._optimize import is_optimized, optimize_with_report
from optimize.diffusion_blocks import KINDS, FusedCalls, flat, keywords_for, make_block, original
from tiny_models import relative_error, tiny_model, token_ids

_KIND = "flux double"


@pytest.fixture
def calls(monkeypatch):
    return FusedCalls(monkeypatch)


@pytest.fixture
def model():
    return narrowbit.optimize(make_block(_KIND))


def test_a_model_without_known_blocks_is_returned_with_a_warning(caplog):
    plain = nn.Sequential(nn.Linear(8, 8))
    assert narrowbit.optimize(plain) is plain
    assert [(r.levelname, r.message) for r in caplog.records] == [
        ("WARNING", "Found no block to fuse")
    ]
    assert not is_optimized(plain)


def test_unknown_blocks_are_reported(caplog):
    narrowbit.optimize(tiny_model("gpt2"))
    assert "unfused (GPT2Block has no fused form): transformer.h.{0,1}" in caplog.text


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"`model` is a str, but needs to be a torch\.nn\.Module"):
        narrowbit.optimize("a/folder")
    block = make_block(_KIND)
    with pytest.raises(ValueError, match=r"`cache_dtype` is torch\.int8, but needs"):
        narrowbit.optimize(block, cache_dtype=torch.int8)
    with pytest.raises(ValueError, match="`cache_dtype` needs a language model"):
        narrowbit.optimize(block, cache_dtype=torch.float8_e4m3fn)
    assert not is_optimized(block)


def test_optimizing_twice_changes_nothing(model, caplog):
    addresses, state = [p.data_ptr() for p in model.parameters()], torch.get_rng_state()
    with caplog.at_level("INFO", logger="narrowbit"):
        narrowbit.optimize(model)
    assert caplog.messages == ["Fused and verified 1 block: 0"]
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert torch.equal(torch.get_rng_state(), state)
    assert "temb" in inspect.signature(model[0].forward).parameters


class _OtherProcessor(transformer_flux.FluxAttnProcessor):
    def __call__(self, *arguments):
        return tuple(2 * output for output in super().__call__(*arguments))


_OBSTACLES = {
    "`ff.net.2` has a hook": lambda b: b.ff.net[2].register_forward_hook(lambda m, x, y: 2 * y),
    "`norm2` has a hook": lambda b: b.norm2.register_forward_pre_hook(lambda m, x: -x[0]),
    "`ff` has a hook or its own forward": lambda b: setattr(b.ff, "forward", torch.tanh),
    "_OtherProcessor in place of": lambda b: b.attn.set_processor(_OtherProcessor()),
    "Identity in place of LayerNorm": lambda b: setattr(b, "norm2", nn.Identity()),
    "GELU is not the tanh form": lambda b: setattr(b.ff.net[0], "approximate", "none"),
    "more or fewer layers": lambda b: b.ff.net.append(nn.Tanh()),
    "with dropout": lambda b: setattr(b.ff.net[1].train(), "p", 1.0),
    "diffusers has fused": lambda b: b.attn.fuse_projections(),
    "ParametrizedLinear": lambda b: nn.utils.parametrizations.weight_norm(b.attn.to_k),
    "float64": lambda b: b.double(),
}


@pytest.mark.parametrize("reason", _OBSTACLES)
def test_an_obstacle_is_reported_or_noticed_later(reason, model, calls):
    fresh = make_block(_KIND)
    for each in (fresh, model):
        _OBSTACLES[reason](each[0])
    assert reason in optimize_with_report(fresh).left["0"]
    assert not is_optimized(fresh)
    keywords = keywords_for(_KIND, model)
    assert torch.equal(calls.run(model, keywords, fused=False), original(model, keywords))
    assert reason in optimize_with_report(model).left["0"]


def test_blocks_that_cannot_be_probed():
    class Other(transformer_flux.FluxTransformerBlock):
        def forward(self, *arguments, **options):
            return super().forward(*arguments, **options)

    blocks = [make_block(_KIND, device="meta"), make_block(_KIND, head_size=12), make_block(_KIND)]
    blocks[2][0].ff.net[2].bias.fill_(torch.inf)
    left = optimize_with_report(nn.ModuleList([*(b[0] for b in blocks), Other(64, 2, 32)])).left
    causes = ["meta device", "probe failed: rotate_heads", "not finite", "its own forward"]
    assert all(cause in why for cause, why in zip(causes, left.values(), strict=True))


def _ignore(argument, monkeypatch):
    for name in {"scale": ["normalize"], "gate": ["normalize", "scaled_matmul"]}[argument]:

        def faulty(*arguments, operation=getattr(ops, name), **options):  # noqa: B008
            return operation(*arguments, **options | {argument: None})

        monkeypatch.setattr(ops, name, faulty)
    if argument == "gate":
        monkeypatch.setattr(ops, "add_gated", lambda input, branch, gate=None: input + branch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lacking", ["scale", "gate"])
@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_a_block_that_disagrees_is_left(kind, lacking, scheme, monkeypatch):
    model = make_block(kind, dtype=torch.bfloat16)
    if scheme:
        narrowbit.quantize(model, scheme)
    _ignore(lacking, monkeypatch)
    assert optimize_with_report(model).left == {"0": "it disagrees with the original on the probe"}
    assert "forward" not in vars(model[0])


def test_a_patch_of_diffusers_is_noticed(model, monkeypatch):
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda heads, *_, **__: heads)
    assert "disagrees" in optimize_with_report(make_block(_KIND)).left["0"]
    assert "disagrees" in optimize_with_report(model).left["0"]


@pytest.mark.parametrize("target", ["block", "part", "processor", "subclass", "instance"])
def test_a_method_that_is_replaced_later(target, calls, monkeypatch):
    model = narrowbit.optimize(make_block("qwen-image"))
    block, keywords = model[0], keywords_for("qwen-image", model)
    subclass = type("Subclass", (type(block),), {})
    owner, name = {
        "block": (type(block), "forward"),
        "part": (type(block.img_mlp), "forward"),
        "processor": (type(block.attn.processor), "__call__"),
        "subclass": (subclass, "forward"),
        "instance": (block, "_modulate"),
    }[target]
    method = getattr(owner, name)

    def negated(*arguments, **options):
        result = method(*arguments, **options)
        return -result if isinstance(result, torch.Tensor) else tuple(-each for each in result)

    monkeypatch.setattr(owner, name, negated)
    if target == "subclass":
        block.__class__ = subclass
    assert torch.equal(calls.run(model, keywords, fused=False), original(model, keywords))


def _assign(model):
    model.load_state_dict(make_block(_KIND).state_dict(), assign=True)


def _briefly_hooked(model):
    hook = model[0].ff.register_forward_hook(lambda *_: None)
    model[0](**keywords_for(_KIND, model))
    hook.remove()


def _copied(copier):
    def change(model):
        other = copier(model)
        other[0].attn.to_k.weight.neg_()
        assert not torch.equal(other[0].attn.to_k.weight, model[0].attn.to_k.weight)
        return other

    return change


_CHANGES = {
    "load": lambda model: model.load_state_dict(make_block(_KIND).state_dict()),
    "assign": _assign,
    "write": lambda model: model[0].attn.to_k.weight.data.neg_(),
    "new data": lambda model: setattr(model[0].attn.to_v.bias, "data", torch.randn(64)),
    "no bias": lambda model: setattr(model[0].attn.to_v, "bias", None),
    "new layer": lambda m: setattr(m[0].attn, "to_q", nn.Linear(64, 64).requires_grad_(False)),
    "epsilon": lambda model: setattr(model[0].norm2, "eps", 1.0),
    "cast": lambda model: model.half().float(),
    "train": lambda model: model.train(),
    "hook": _briefly_hooked,
    "deepcopy": _copied(copy.deepcopy),
    "pickle": _copied(lambda model: pickle.loads(pickle.dumps(model))),
}


@pytest.mark.parametrize("change", _CHANGES)
def test_a_changed_block_stays_fused_and_right(change, model, calls):
    keywords, result = keywords_for(_KIND, model), _CHANGES[change](model)
    model = result if isinstance(result, nn.Module) else model
    expected = original(model, keywords)
    assert relative_error(calls.run(model, keywords, fused=True), expected) < 1e-5


def test_moving_frees_the_merged_weights(cuda, calls):
    model = narrowbit.optimize(make_block(_KIND, device=cuda)).cpu()  # leaves PyTorch's workspaces
    before = torch.cuda.memory_allocated()
    keywords = keywords_for(_KIND, model.to(cuda))
    assert relative_error(calls.run(model, keywords, fused=True), original(model, keywords)) < 1e-5
    del keywords
    model.cpu()
    assert torch.cuda.memory_allocated() <= before


def test_quantizing_afterwards_frees_the_float_layers(model, calls):
    layer = weakref.ref(model[0].attn.to_q)
    keywords = keywords_for(_KIND, narrowbit.quantize(model, "int8-weight"))
    assert layer() is None
    assert relative_error(calls.run(model, keywords, fused=True), original(model, keywords)) < 1e-5


def test_calibration_sees_the_original():
    models = tiny_model(), narrowbit.optimize(tiny_model())
    assert is_optimized(models[1])
    plain, ours = (narrowbit.quantize(m, "int8", calibration=[token_ids()]) for m in models)
    assert all(map(torch.equal, plain.parameters(), ours.parameters()))


def test_a_shallow_copy_needs_its_original():
    block = copy.copy(narrowbit.optimize(make_block(_KIND))[0])
    with pytest.raises(RuntimeError, match="shallow copy of an optimized block"):
        block(**keywords_for(_KIND, block))


def test_a_deleted_model_is_freed_at_once():
    layer = weakref.ref(narrowbit.optimize(make_block(_KIND))[0].attn.to_q)
    assert layer() is None


@pytest.mark.parametrize("wanted", ["input", "weight"])
def test_gradients_come_from_the_original(wanted, model):
    keywords = keywords_for(_KIND, model)
    leaf = keywords["temb"] if wanted == "input" else model[0].attn.to_k.weight
    leaf.requires_grad_()
    outputs = flat(model[0](**keywords)), original(model, keywords)
    assert torch.equal(*(torch.autograd.grad(output.sum(), leaf)[0] for output in outputs))


def test_autocast_and_compilation_see_the_original(model, calls):
    keywords = keywords_for(_KIND, model)
    with torch.autocast("cpu"):
        assert torch.equal(calls.run(model, keywords, fused=False), original(model, keywords))
    model[0].compile(backend="eager", fullgraph=True)
    assert torch.equal(calls.run(model, keywords, fused=False), original(model, keywords))


def test_merging_under_inference_mode_leaves_ordinary_parameters(model, calls):
    _assign(model)
    with torch.inference_mode():
        calls.run(model, keywords_for(_KIND, model), fused=True)
    assert not any(parameter.is_inference() for parameter in model.parameters())
