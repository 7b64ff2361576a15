"""The forms that `calibration` takes."""

import weakref

import pytest
import torch
from torch import nn

import narrowbit
from narrowbit._calibration import text_windows
from narrowbit._calibration.activations import SAMPLE_ROWS, Activations
from narrowbit._calibration.sampling import sample_text
from narrowbit._quantize import quantize_with_report
from tiny_models import BOS, PAD, tiny_model, tiny_tokenizer, token_ids


def state_after(calibration, model=None, **options):
    model = model or tiny_model()
    quantize_with_report(model, "int8-static", calibration=calibration, **options)
    return model.state_dict()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_every_form_of_the_same_input_gives_the_same_model():
    tokenizer, text = tiny_tokenizer(), "The quick brown fox jumps over the lazy dog."
    encoding = tokenizer(text, return_tensors="pt")
    ids = encoding["input_ids"]
    expected = state_after([ids])
    for form in ([(ids,)], [{"input_ids": ids}], [encoding], iter([ids]), [text]):
        assert_same(state_after(form, tokenizer=tokenizer), expected)


@pytest.mark.parametrize("architecture", ["gpt2", "opt"])  # OPT flattens batch and tokens
def test_padding_does_not_reach_the_ranges(architecture, device):
    ids = token_ids(1, 12)
    padded = {
        "input_ids": nn.functional.pad(ids, (0, 20), value=PAD),
        "attention_mask": nn.functional.pad(torch.ones_like(ids), (0, 20)),
    }
    expected, actual = (
        state_after([batch], tiny_model(architecture).to(device)) for batch in (ids, padded)
    )
    for name in expected:
        if name.endswith("input_scale"):
            torch.testing.assert_close(actual[name], expected[name], rtol=1e-3, atol=0)


def test_nothing_but_padding_is_an_error():
    batch = {"input_ids": token_ids(2, 24), "attention_mask": torch.zeros(2, 24)}
    with pytest.raises(ValueError, match="needs inputs with unmasked tokens"):
        narrowbit.quantize(tiny_model("gpt2"), "int8", calibration=[batch])


def test_inputs_are_not_kept():
    alive = []

    def stream():
        for _ in range(10):
            assert sum(input() is not None for input in alive) <= 2  # the probe and the last one
            input = torch.randn(4, 8)
            alive.append(weakref.ref(input))
            yield input

    model = nn.Sequential(nn.Linear(8, 8))
    assert quantize_with_report(model, "int8", calibration=stream()).calibration_inputs == 10


def test_the_sample_of_rows_is_bounded_and_covers_every_input():
    record = Activations(torch.zeros(1, 4))
    for index in range(8):
        record.add(torch.full((1000, 4), float(index)))
    assert len(record.rows) == SAMPLE_ROWS
    assert record.rows[:, 0].long().bincount(minlength=8).min() > SAMPLE_ROWS / 16


def test_calibration_changes_no_statistics_and_no_input():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.Linear(8, 8))
    input = torch.randn(4, 8)
    original = input.clone()
    narrowbit.quantize(model, "fp8-static", calibration=[input])
    assert model[1].num_batches_tracked == 0
    assert model[2].training
    assert torch.equal(input, original)


def test_self_calibration_is_repeatable_and_leaves_the_rng_alone(device):
    states = []
    for seed in (1, 2):
        model = tiny_model(max_position_embeddings=16).to(device)
        torch.manual_seed(seed)
        expected = torch.rand(4, device=device)
        torch.manual_seed(seed)
        states.append(state_after("self", model))
        assert torch.equal(torch.rand(4, device=device), expected)
    assert_same(*states)


@pytest.mark.parametrize("architecture", ["gpt2", "mamba"])
@torch.no_grad()
def test_sampling_with_a_cache_follows_the_model(architecture, monkeypatch):
    monkeypatch.setattr("narrowbit._calibration.sampling.WINDOW_TOKENS", 12)
    model = tiny_model(architecture, tie_word_embeddings=False)
    model.lm_head.weight *= 1e5  # so that the likeliest token is all but certain
    ids = sample_text(model, lambda *_: None)
    likeliest = model(ids).logits.argmax(-1)
    assert (likeliest[:, :-1] == ids[:, 1:]).float().mean() > 0.98
    assert len(ids[:, 0].unique()) > 8


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ([], ValueError, "`calibration` is empty"),
        ("text.txt", ValueError, "the only string it takes"),
        (token_ids(), TypeError, "put a single input in a list"),
        (["some text"], TypeError, "item 0 is a str"),
        ("self", ValueError, "needs a causal language model"),
        ([token_ids(), token_ids() + 1000], IndexError, "failed on calibration input 1"),
    ],
)
def test_bad_calibration_is_named(calibration, error, message):
    with pytest.raises(error, match=message):
        narrowbit.quantize(tiny_model("bert"), "int8", calibration=calibration)


@pytest.mark.parametrize(
    ("characters", "shapes"),
    [(50_000, [(1, 512)] * 16), (1100, [(1, 512)] * 2), (30, [(1, 31)])],
)
def test_text_windows_fit_the_text(characters, shapes):
    windows = text_windows(tiny_tokenizer(add_bos=True), "x" * characters)
    assert [window.shape for window in windows] == shapes
    assert all(window[0, 0] == BOS and BOS not in window[0, 1:] for window in windows)


def test_text_windows_spread_over_the_text_and_fit_the_model():
    tokenizer = tiny_tokenizer()
    windows = text_windows(tokenizer, "a" * 5000 + "b" * 5000, windows=2, model=tiny_model("gpt2"))
    assert [tokenizer.decode(window[0]) for window in windows] == ["a" * 128, "b" * 128]
    with pytest.raises(ValueError, match="`text` is blank"):
        text_windows(tokenizer, " \n")


@pytest.mark.parametrize("repeats", [2**16, 2**20])
def test_of_a_long_text_only_the_windows_are_encoded(repeats):
    tokenizer, sizes = tiny_tokenizer(), []

    def counting(text, **options):
        sizes.append(len(text))
        return tokenizer(text, **options)

    text = "".join(f" {letter}{letter}" * repeats for letter in "abcd")
    for between, letters in ((False, "ac"), (True, "bd")):
        windows = text_windows(counting, text, windows=2, length=6, between=between)
        assert [tokenizer.decode(ids[0]) for ids in windows] == [f" {x}{x}" * 2 for x in letters]
    assert sum(sizes) < 2000


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_sampling_feeds_the_model_each_token_once(family):
    model, widths = tiny_model(family), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda module, args: widths.append(args[0].shape[1])
    )
    ids = sample_text(model, lambda stage, done, total: None)
    assert widths == [1] * (ids.shape[1] - 1)
