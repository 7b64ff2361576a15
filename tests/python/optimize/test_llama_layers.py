"""The fused layers, in the ordinary call and in decoding, against the model as it was."""

import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import narrowbit
from narrowbit import ops
from narrowbit._nn import SCHEMES
from narrowbit._optimize import optimize_with_report
from narrowbit._optimize.llama.layer import FusedLayer
from narrowbit._optimize.llama.stack import StackForward
from optimize.llama_support import assert_agree, counting, decoded_logits, exact_copy, padded, pair
from tiny_models import relative_error, tiny_model, token_ids

WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MIXED = {**WINDOW, "layer_types": ["full_attention", "sliding_attention"]}
ARCHITECTURES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", MIXED),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], **MIXED}),
}
# The prompts have 12 tokens, so decoding passes the length at which frequencies change.
ROPES = {
    "linear": {},
    "dynamic": {},
    "yarn": {"original_max_position_embeddings": 7},
    "llama3": {"original_max_position_embeddings": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    "longrope": {
        "original_max_position_embeddings": 14,
        "short_factor": [1.0] * 8,
        "long_factor": [3.0] * 8,
    },
}


@torch.no_grad()
def check_both_paths(plain, optimized):
    inputs, more = padded(device=plain.device), token_ids(3, 6, seed=1, device=plain.device)
    models, seen = (optimized, plain, exact_copy(plain)), inputs["attention_mask"].bool()
    with counting(method="__call__") as calls:
        assert_agree(*(model(**inputs).logits[seen] for model in models))
        assert_agree(*(model(more).logits for model in models))
    assert calls.call_count == 4
    with counting() as steps:
        assert_agree(*(decoded_logits(model, inputs, more) for model in models))
    assert steps.called


@pytest.mark.parametrize(
    ("scheme", "dtype"), [(None, torch.float32), ("int8", torch.bfloat16), ("nf4", torch.float16)]
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture(name, scheme, dtype, device):
    architecture, options = ARCHITECTURES[name]
    check_both_paths(*pair(architecture, scheme, device, dtype=dtype, **options))


@pytest.mark.parametrize("scheme", [None, *sorted(SCHEMES.keys() - {"int8", "nf4"})])
def test_each_other_scheme(scheme, device):
    check_both_paths(*pair("qwen2", scheme, device, dtype=torch.bfloat16))


@pytest.mark.parametrize("kind", ROPES)
def test_each_rope(kind, device):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0, **ROPES[kind]}
    check_both_paths(*pair(device=device, rope_parameters=rope, max_position_embeddings=14))


@pytest.mark.parametrize(
    "options", [{"attn_implementation": "eager"}, {"hidden_act": "gelu_pytorch_tanh"}], ids=str
)
def test_other_attention_and_activation(options, device):
    plain, optimized = pair(device=device, **options)
    ids = token_ids(device=device)
    with torch.no_grad():
        assert_agree(*(model(ids).logits for model in (optimized, plain, exact_copy(plain))))


def test_the_tolerance_notices_a_window_that_is_one_too_long():
    plain, _ = pair("mistral", "int8", dtype=torch.bfloat16, sliding_window=5)
    _, wrong = pair("mistral", "int8", dtype=torch.bfloat16, sliding_window=6)
    with pytest.raises(AssertionError, match="they differ by"):
        check_both_paths(plain, wrong)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_a_call_goes_on_from_transformers_cache(kind, device):
    plain, optimized = pair(device=device)
    ids = token_ids(device=device)
    size = {"max_cache_len": 32} if kind == "StaticCache" else {}
    cache = getattr(transformers, kind)(config=plain.config, **size)
    parts = [optimized(part, None, None, cache).logits for part in ids.split([16, 7, 1], 1)]
    assert relative_error(torch.cat(parts, 1), plain(ids).logits) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("scheme", [None, "int8", "nf4"])
@pytest.mark.parametrize(("kept", "computed"), [(0, 12), (1, 1), (5, 5), (20, 12), ([0, 7], 12)])
def test_the_last_layer_computes_only_the_tokens_that_are_kept(scheme, kept, computed, device):
    plain, optimized = pair(scheme=scheme, device=device, dtype=torch.bfloat16)
    narrowbit.optimize(optimized)  # a second time
    kept = torch.tensor(kept, device=device) if isinstance(kept, list) else kept
    ids, caches = token_ids(3, 12, device=device), []

    def logits(model):
        caches.append(transformers.DynamicCache(config=model.config))
        return model(ids, None, None, caches[-1], logits_to_keep=kept).logits

    with counting(method="_feed_forward") as calls:
        assert_agree(*map(logits, (optimized, plain, exact_copy(plain))))
    assert [call.args[1].stream.shape[1] for call in calls.call_args_list] == [12, computed]
    assert_agree(*(cache.layers[-1].values for cache in caches))


@torch.no_grad()
@pytest.mark.parametrize("part", ["model", "model.norm", "model.layers.1"])
def test_a_hook_sees_the_tokens_that_are_not_kept(part):
    _, optimized = pair()
    seen = []
    optimized.get_submodule(part).register_forward_hook(lambda *call: seen.append(call[2][0]))
    optimized(token_ids(1, 12), logits_to_keep=1)
    assert [hidden.shape[-2] for hidden in seen] == [12]


@torch.no_grad()
def test_a_forward_patched_into_the_class_sees_the_tokens_that_are_not_kept(monkeypatch):
    @functools.wraps(transformers.LlamaForCausalLM.forward)
    def forward(self, input_ids, logits_to_keep=0, **options):
        return self.model(input_ids, **options).last_hidden_state

    _, optimized = pair()
    monkeypatch.setattr(type(optimized), "forward", forward)
    assert optimized(token_ids(1, 12), logits_to_keep=1).shape[1] == 12


@torch.no_grad()
def test_a_forward_patched_into_the_stack_sees_the_tokens_that_are_not_kept(monkeypatch):
    stock = transformers.LlamaModel.forward

    def pooling(self, *arguments, **options):
        output = stock(self, *arguments, **options)
        output.last_hidden_state = output.last_hidden_state.mean(1, keepdim=True)
        return output

    models, ids = pair(), token_ids(1, 12)
    monkeypatch.setattr(transformers.LlamaModel, "forward", pooling)
    assert relative_error(*(model(ids, logits_to_keep=1).logits for model in models)) < 1e-5


def test_hidden_states_and_gradients_come_from_the_original():
    plain, optimized = pair()
    ids = token_ids()
    with counting(StackForward, "run") as calls:
        for model in (plain, optimized):
            model(ids, labels=ids).loss.backward()
        with torch.no_grad():
            states = [
                one(ids, output_hidden_states=True).hidden_states for one in (plain, optimized)
            ]
    assert not calls.called
    torch.testing.assert_close(*states)
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (plain, optimized)))
    check_both_paths(plain, optimized)  # the hooks that transformers left do not stop the fusing


@torch.no_grad()
@pytest.mark.parametrize("part", ["layers.0", "layers.1.mlp.up_proj", "norm", "embed_tokens"])
def test_a_hook_takes_effect(part):
    models, inputs = pair(), padded()
    before = models[0](**inputs).logits
    for model in models:
        model.model.get_submodule(part).register_forward_hook(lambda _, __, output: output + 0.5)
    expected, found = (model(**inputs).logits for model in models)
    assert relative_error(found, expected) < 1e-5 < 0.1 < relative_error(before, expected)
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=5) for model in models))


@torch.no_grad()
def test_copies_are_optimized_and_have_their_own_weights():
    plain, optimized = pair(scheme="int8")
    ids = token_ids()
    expected = optimized(ids).logits
    copies = [copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))]
    optimized.model.layers[0].mlp.up_proj.weight.zero_()
    for model in copies:
        assert torch.equal(model(ids).logits, expected)
        check_both_paths(plain, model)


def test_a_shallow_copy_needs_its_original():
    shallow = copy.copy(pair()[1].model)
    with pytest.raises(ReferenceError, match="deepcopy"):
        shallow(token_ids())


def test_no_graph_keeps_replaced_or_deleted_weights(device):
    model = pair(device=device)[1]
    model.generate(**padded(device=device), max_new_tokens=3)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    narrowbit.quantize(model, "int8")
    gc.collect()
    assert weight() is None

    model.generate(**padded(device=device), max_new_tokens=3)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"architecture": "gemma"}, "GemmaDecoderLayer has no fused form"),
        ({"hidden_act": "relu"}, "its activation is ReLU"),
        ({"head_dim": 24}, "its head size is 24"),
    ],
)
def test_what_is_unknown_is_left_and_reported(options, why):
    model = tiny_model(**options)
    report = optimize_with_report(model)
    assert not report.fused
    assert [reason[: len(why)] for reason in report.left.values()] == [why, why]
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_layer_that_disagrees_is_left(monkeypatch):
    model = tiny_model(initializer_range=0.1)
    module = transformers.models.llama.modeling_llama
    monkeypatch.setattr(module, "rotate_half", lambda x: x.flip(-1))
    assert set(optimize_with_report(model).left.values()) == {
        "it disagrees with the original on the probe"
    }
    with counting(FusedLayer, "__call__") as calls, torch.no_grad():
        model(token_ids())
    assert not calls.called


FP8_CACHE = " with an FP8 cache"
# The operation, the option that it is given wrongly, and how the reason ends.
DECODING_FAULTS = {
    "no mask": ("decode_attention", "mask", lambda _: None, ""),
    "a longer window": ("decode_attention", "window", lambda window: window + 1, ""),
    "another scale": ("decode_attention", "scale", lambda scale: 2 * scale, ""),
    "another place": ("rotate_heads", "start", lambda start: start - 1, ""),
    "scales read swapped": ("decode_attention", "cache_scales", lambda x: x[::-1], FP8_CACHE),
    "scales written swapped": ("rotate_heads", "cache_scales", lambda x: x[::-1], FP8_CACHE),
}


@pytest.mark.parametrize(("scheme", "dtype"), [(None, torch.float32), ("int8", torch.bfloat16)])
@pytest.mark.parametrize("fault", DECODING_FAULTS)
def test_a_layer_that_disagrees_only_in_decoding_is_left(monkeypatch, fault, scheme, dtype, device):
    operation, option, spoil, ending = DECODING_FAULTS[fault]
    sound = getattr(ops, operation)

    def damaged(*arguments, **options):
        if options.get(option) is not None:
            options[option] = spoil(options[option])
        return sound(*arguments, **options)

    model, _ = pair(scheme=scheme, device=device, dtype=dtype)
    monkeypatch.setattr(ops, operation, damaged)
    report = optimize_with_report(model)
    why = f"it disagrees with the original on the decoding probe{ending}"
    assert (report.fused, list(report.left.values())) == ([], [why, why])


def test_a_layer_that_cannot_decode_is_left(monkeypatch):
    monkeypatch.setattr(ops, "decode_attention", mock.Mock(side_effect=RuntimeError("no kernel")))
    left = optimize_with_report(tiny_model()).left
    assert set(left.values()) == {"the decoding probe failed: no kernel"}


def test_a_users_attention_is_no_reason_to_leave_a_layer(monkeypatch):
    def doubled(*arguments, **options):
        return 2 * ALL_ATTENTION_FUNCTIONS["sdpa"](*arguments, **options)[0], None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "doubled", doubled)
    _, optimized = pair(attn_implementation="doubled")
    assert optimized.model.layers[0].self_attn.config._attn_implementation == "doubled"


def test_a_cache_is_fp8_or_of_the_models_dtype():
    with pytest.raises(ValueError, match=r"`cache_dtype` is float16, .* the model's float32"):
        narrowbit.optimize(tiny_model(), cache_dtype=torch.float16)
