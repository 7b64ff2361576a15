"""The fast loop against transformers' own. In fp32 their logits are too close to change a token."""

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import narrowbit
from narrowbit._optimize.llama import cache, decoder
from narrowbit._optimize.llama.graph import Replayer
from narrowbit._optimize.llama.step import Step
from optimize.llama_support import counting, decoded_logits, padded, pair
from tiny_models import relative_error, tiny_tokenizer, token_ids


class Streamer:
    def __init__(self, on_put=lambda count: None):
        self.events, self.on_put = [], on_put

    def put(self, tokens):
        assert tokens.device.type == "cpu"
        self.events.append(tokens)
        self.on_put(len(self.events))

    def end(self):
        self.events.append(torch.tensor(-1))


def same_tokens(models, inputs, *, is_fast=True, **options):
    """Also the same streams, and the same state of the random generator afterwards."""
    outcomes = []
    with counting(Step, "__call__") as steps:
        for model in models:
            torch.manual_seed(3)
            streamer = None if "num_beams" in options else Streamer()
            ids = model.generate(**inputs, **{"max_new_tokens": 10, **options}, streamer=streamer)
            events = streamer and [event.tolist() for event in streamer.events]
            outcomes.append((ids.tolist(), events, torch.rand(1, device=model.device).item()))
    assert outcomes[0] == outcomes[1]
    assert steps.called == is_fast
    return ids


@pytest.fixture
def models(device):
    return pair(device=device)


@pytest.fixture
def inputs(device):
    return padded(device=device)


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(cache, "_GRANULE", 8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 1.5},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
        {"guidance_scale": 2.0},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row, 200, len(ids)))},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 3 == 0], "max_new_tokens": 40},
    ],
    ids=lambda options: ",".join(options) or "greedy",
)
def test_options_of_the_fast_loop(models, inputs, options):
    same_tokens(models, inputs, **options)


@pytest.mark.parametrize("do_sample", [False, True])
def test_rows_end_one_by_one(models, inputs, do_sample):
    free = same_tokens(models, inputs, do_sample=do_sample)
    ends = [free[row, 13 + 2 * row].item() for row in range(3)]
    ids = same_tokens(models, inputs, do_sample=do_sample, eos_token_id=ends, pad_token_id=0)
    assert ids.shape[1] < free.shape[1]
    assert (ids[:, -1] == 0).any()


def test_stop_strings(models, device):
    tokenizer, prompt = tiny_tokenizer(), {"input_ids": token_ids(1, device=device)}
    allowed = tokenizer.convert_tokens_to_ids(list("abcdef"))
    options = {"prefix_allowed_tokens_fn": lambda *_: allowed, "tokenizer": tokenizer}
    stop = tokenizer.decode(same_tokens(models, prompt, **options)[0, 26:28])
    assert same_tokens(models, prompt, **options, stop_strings=stop).shape[1] <= 28


def test_prompts_of_one_token_and_masks_with_holes(models, device):
    same_tokens(models, {"input_ids": token_ids(2, 1, device=device)})
    ids = token_ids(2, 6, device=device)
    mask = torch.tensor([[1, 1, 0, 1, 0, 0], [1, 0, 1, 1, 1, 1]], device=device)
    same_tokens(models, {"input_ids": ids, "attention_mask": mask})
    same_tokens(models, {"input_ids": ids, "position_ids": 3 * torch.arange(6).to(ids)[None]})


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"prefill_chunk_size": 5},
    ],
    ids=",".join,
)
def test_other_options_take_transformers_loop(models, inputs, options):
    same_tokens(models, inputs, is_fast=False, **options)


@pytest.mark.parametrize("order", [[1, 0], [0]], ids=["reversed", "dropped"])
def test_rearranged_layers_take_transformers_loop(models, inputs, order):
    for model in models:
        model.model.layers = torch.nn.ModuleList(model.model.layers[index] for index in order)
    same_tokens(models, inputs, is_fast=False)


@pytest.mark.parametrize("name", ["mine", "sdpa"])
def test_an_attention_function_of_the_users_applies(models, inputs, name, monkeypatch):
    def sharper(*arguments, scaling, **options):
        return sdpa_attention_forward(*arguments, scaling=4 * scaling, **options)

    before = same_tokens(models, inputs)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, sharper)
    for model in models:
        model.config._attn_implementation = name
    assert not torch.equal(same_tokens(models, inputs, is_fast=False), before)


def test_norms_in_another_dtype_than_the_embeddings(inputs, device):
    models = pair(scheme="int8-weight", device=device, dtype=torch.bfloat16)
    for model in models:
        for name, module in model.named_modules():
            if name.endswith(("norm", "lm_head")):
                module.float()
    same_tokens(models, inputs, is_fast=False)


def test_embeddings_for_a_prompt_take_transformers_loop(models, device):
    prompt = {"inputs_embeds": torch.randn(2, 5, 64, device=device)}
    same_tokens(models, prompt, is_fast=False)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_scores_and_a_cache_to_go_on_from(architecture, inputs, device):
    window = {"sliding_window": 6} if architecture == "mistral" else {}
    models = pair(architecture, device=device, **window)
    options = {"return_dict_in_generate": True, "output_scores": True, "repetition_penalty": 2.0}
    expected, found = (model.generate(**inputs, **options, max_new_tokens=4) for model in models)
    assert list(found) == list(expected)
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)
    models[1].generate(**padded(device=device, seed=1), max_new_tokens=4)  # must not write to it
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    more = {"attention_mask": mask, "max_new_tokens": 6}
    name = list(found)[-1]
    continued = models[1].generate(found.sequences, **more, **{name: found[name]})
    assert torch.equal(continued, models[0].generate(found.sequences, **more))


def test_the_cache_follows_the_length_reached(models, inputs, small_caches):
    stop = [lambda ids, scores: torch.full_like(ids[:, 0], ids.shape[1] >= 90).bool()]
    with counting(cache.StaticCache, "grow") as grow:
        same_tokens(models, inputs, max_new_tokens=10**9, stopping_criteria=stop)
    assert [call.args[1] for call in grow.call_args_list] == [40, 64, 104]


def test_an_fp8_cache(inputs, device, small_caches, caplog):
    plain, optimized = pair(device=device, dtype=torch.bfloat16, cache_dtype=torch.float8_e4m3fn)
    more = token_ids(3, 20, seed=1, device=device)
    with counting(cache.StaticCache, "grow") as grow:
        found, expected = (decoded_logits(model, inputs, more) for model in (optimized, plain))
    assert grow.call_args.args[0].layers[0].keys.dtype == torch.float8_e4m3fn
    assert relative_error(found, expected) < 2**-4  # the largest rounding of one e4m3 value

    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    found, expected = (model.generate(**inputs, **options)[-1] for model in (optimized, plain))
    assert 0.01 < relative_error(found.layers[0].values, expected.layers[0].values) < 2**-4
    with caplog.at_level(logging.WARNING, "narrowbit"):
        optimized.generate(**inputs, max_new_tokens=2, use_cache=False)
    assert "transformers' loop and cache" in caplog.text


def test_no_change_between_calls_goes_unnoticed(models, inputs, device):
    def each(change):
        for model in models:
            change(model, model.model.layers[1].self_attn)
        return same_tokens(models, padded(device=models[0].device)).tolist()

    weight = torch.randn(32, 64, device=device) / 8
    seen = [
        each(lambda *_: None),
        each(lambda _, attention: attention.v_proj.weight.data.mul_(-3)),
        each(lambda _, attention: setattr(attention.v_proj.weight, "data", weight.clone())),
        each(lambda _, attention: setattr(attention, "scaling", 3.0)),
        each(lambda model, _: setattr(model.model.norm.weight, "data", weight[0].clone())),
        each(lambda model, _: narrowbit.quantize(model, "int8-weight")),
    ]
    assert all(before != after for before, after in itertools.pairwise(seen[:5]))
    same_tokens(models, padded(2, device=device))
    same_tokens(models, padded(2, 7, device=device, seed=2))
    same_tokens(models, {"input_ids": token_ids(2, device=device)})
    with torch.inference_mode():
        same_tokens(models, inputs)
    same_tokens(models, inputs)
    assert each(lambda model, _: model.cpu()) == each(lambda model, _: model.to(device)) == seen[-1]

    more = token_ids(3, 4, device=device)
    expected, found = (decoded_logits(model.half(), inputs, more) for model in models)
    assert relative_error(found, expected) < 0.02


def test_lora_applies_while_it_is_there(models, inputs):
    peft = pytest.importorskip("peft", reason="needs peft")
    before = same_tokens(models, inputs)
    wrapped = []
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
        wrapped.append(peft.get_peft_model(model, config).eval())
    adapted = same_tokens(wrapped, inputs, is_fast=False)
    assert not torch.equal(adapted, before)
    assert torch.equal(same_tokens([one.merge_and_unload() for one in wrapped], inputs), adapted)


def test_a_callback_that_replaces_a_weight(models, inputs):
    def generate(model, change):
        streamer = Streamer(lambda count: count == 4 and change(model.model.layers[1].mlp.up_proj))
        return decoded_logits(model, inputs | {"streamer": streamer}, inputs["input_ids"][:, -6:])

    def negate(layer):
        layer.weight = torch.nn.Parameter(-layer.weight)

    # On a GPU the next step is under way already. The last MLP leaves no trace in the cache.
    expected, found = (generate(model, negate)[:, 4:] for model in models)
    assert relative_error(found, expected) < 1e-5
    with pytest.raises(RuntimeError, match="during the call"):
        generate(models[1], lambda layer: layer.register_forward_hook(lambda *_: None))


def test_a_call_from_a_callback_and_an_interrupted_one(models, inputs, device):
    other, inner = padded(device=device, seed=1), []
    expected = [models[0].generate(**one, max_new_tokens=5) for one in (inputs, other)]
    with pytest.raises(ZeroDivisionError):
        models[1].generate(**inputs, max_new_tokens=5, streamer=Streamer(lambda n: 1 / (n - 4)))
    streamer = Streamer(lambda _: inner.append(models[1].generate(**other, max_new_tokens=5)))
    assert torch.equal(
        models[1].generate(**inputs, max_new_tokens=5, streamer=streamer), expected[0]
    )
    assert [ids.tolist() for ids in inner] == [expected[1].tolist()] * 6


def test_calls_from_threads(models, device, small_caches):
    def generate(model, seed):
        options = {"do_sample": True, "top_k": 1} if seed % 2 else {}
        return model.generate(**padded(device=device, seed=seed), max_new_tokens=20, **options)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda seed: generate(models[1], seed), range(6)))
    for seed, ids in enumerate(found):
        assert torch.equal(ids, generate(models[0], seed))


def test_a_graph_is_kept_with_a_small_cache_only(cuda, monkeypatch):
    models = pair(device=cuda)
    with counting(Replayer, "_capture") as captures:
        for seed in range(3):
            same_tokens(models, padded(length=12 + seed, device=cuda, seed=seed))
    assert captures.call_count == 1
    del captures
    held = torch.cuda.memory_allocated()
    monkeypatch.setattr(decoder, "_KEPT_BYTES", 0)
    same_tokens(models, padded(device=cuda))
    assert models[1].model.forward.idle_steps[0].cache is None
    assert torch.cuda.memory_allocated() <= held


def test_graphs_take_over_each_others_memory(cuda):
    model = pair(scheme="int8", device=cuda)[1]

    def reserved_after(calls):
        for call in range(calls):
            model.generate(**padded(1 + call % 2, device=cuda), max_new_tokens=3)
        return torch.cuda.memory_reserved()

    assert reserved_after(4) >= reserved_after(8)


def test_on_a_stream_of_the_callers(cuda):
    models, inputs = pair(device=cuda), padded(device=cuda)
    expected = same_tokens(models, inputs).tolist()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert same_tokens(models, inputs).tolist() == expected


def test_a_model_that_was_not_optimized_keeps_its_loop(models, inputs):
    plain = transformers.AutoModelForCausalLM.from_config(models[1].config).to(models[1].device)
    same_tokens([plain, plain], inputs, is_fast=False)
