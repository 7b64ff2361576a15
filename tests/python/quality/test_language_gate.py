import copy
import math
import weakref

import pytest
import torch

import narrowbit
from narrowbit._calibration.sampling import sample_text
from narrowbit._quality.language import figures, scoring
from narrowbit._quality.language import text as texts
from tiny_models import BOS, tiny_model, tiny_tokenizer

TEXT = "".join(f"Line {number} costs {number**3 % 97} €. \n" for number in range(60))


def model(architecture="llama", **options):
    return tiny_model(architecture, **{"initializer_range": 0.2, **options})


def quantized(reference, scheme="nf4"):
    return narrowbit.quantize(copy.deepcopy(reference), scheme)


def gate(reference, candidate=None, **options):
    defaults = {"text": TEXT, "tokenizer": tiny_tokenizer(), "window": 32, "max_tokens": 256}
    return narrowbit.gate(reference, candidate, **defaults | options)


@pytest.mark.parametrize(
    ("architecture", "add_bos"),
    [("llama", False), ("llama", True), ("gpt2", True)],
)
@torch.no_grad()
def test_the_figures_are_those_of_float64(architecture, add_bos, device):
    reference = model(architecture).to(device)
    candidate, tokenizer = quantized(reference), tiny_tokenizer(add_bos=add_bos)
    report = gate(reference, candidate, tokenizer=tokenizer, max_tokens=300)

    windows = torch.tensor(tokenizer(TEXT)["input_ids"][:288], device=device).view(9, 32)
    if add_bos:
        windows[:, 0] = BOS
    p, q = (
        torch.cat([one(ids[None]).logits for ids in windows])[:, 16:31].double().log_softmax(-1)
        for one in (reference, candidate)
    )
    kl = (p.exp() * (p - q)).sum(-1)
    first, second = (-one.gather(-1, windows[:, 17:, None]).mean().item() for one in (p, q))
    expected = {
        "kl_mean": kl.mean().item(),
        "kl_p99": kl.quantile(0.99).item(),
        "kl_max": kl.max().item(),
        "perplexity_ratio": math.exp(second - first),
        "reference_perplexity": math.exp(first),
        "candidate_perplexity": math.exp(second),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
    }
    [case] = report.cases
    assert {one.key: one.value for one in case.metrics} == pytest.approx(expected, rel=1e-4)
    low, high = case.metrics[0].interval
    margin = 2.306 * kl.mean(1).std().item() / 3  # Student's, for 9 windows
    assert low < report["kl_mean"] < high
    assert (high - low) / 2 == pytest.approx(margin, rel=0.2)
    assert (case.settings["windows"], case.settings["scored_tokens"]) == (9, 9 * 15)
    assert case.passages[0].kl == pytest.approx(kl[kl.sum(1).argmax()].tolist(), rel=1e-3)
    assert case.candidate_cost.weight_bytes < case.reference_cost.weight_bytes
    assert len(case.layers) == (14 if architecture == "llama" else 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_against_itself_has_no_kl_at_all(dtype, device):
    reference = model("gpt2", dtype=dtype).to(device).train()  # with dropout
    report = gate(reference, copy.deepcopy(reference), max_kl=0, max_ppl_ratio=1)
    assert report
    assert (report["kl_max"], report["perplexity_ratio"], report["top1_agreement"]) == (0, 1, 1)
    assert report.cases[0].passages == ()
    assert reference.training


def test_either_limit_fails_it():
    reference = model()
    candidate = quantized(reference)
    found = gate(reference, candidate)
    kl, ratio = found["kl_mean"], found["perplexity_ratio"]
    assert kl > 0.05
    assert not found
    assert gate(reference, candidate, max_kl=kl, max_ppl_ratio=ratio)
    assert not gate(reference, candidate, max_kl=0.999 * kl)
    assert not gate(reference, candidate, max_kl=kl, max_ppl_ratio=0.999 * ratio)


@pytest.mark.parametrize("role", ["reference", "candidate"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_logit_that_is_not_finite_fails_it(role, value, device):
    models = {"reference": model().to(device), "candidate": model().to(device)}

    def spoil(module, inputs, logits):
        logits[:, -2:-1, 7] = value

    models[role].lm_head.register_forward_hook(spoil)
    report = gate(*models.values(), max_kl=1e9)
    assert not report
    assert report.cases[0].faults == (
        f"the {role} gave NaN or infinite logits for 8 of 120 tokens",
    )
    assert '"kl_mean": "NaN"' in report.to_json()


@pytest.mark.parametrize(
    ("architecture", "scheme"), [("llama", "int8"), ("gpt2", "fp8-static"), ("mixtral", "nf4")]
)
def test_a_scheme_leaves_the_callers_model_alone(architecture, scheme, device):
    reference = model(architecture).to(device)
    state, config = copy.deepcopy(reference.state_dict()), reference.config.to_dict()
    random_state = torch.get_rng_state()
    report = gate(reference, scheme=scheme, attention="int8")
    assert report["kl_mean"] > 0
    torch.testing.assert_close(reference.state_dict(), state, rtol=0, atol=0)
    assert reference.config.to_dict() == config
    assert reference.config._attn_implementation == "sdpa"
    assert not any(module._forward_hooks for module in reference.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_sampled_text_repeats_and_is_not_calibrations(device):
    reference = model().to(device)

    def sampled(seed=texts.SEED, tokenizer=None):
        with torch.no_grad():
            return texts.sampled_windows(reference, tokenizer, 40, 8, seed, lambda *_: None)

    with torch.no_grad():
        calibration = sample_text(reference, lambda *_: None, length=8)
    rows = torch.cat([sampled(), sampled(texts.SEED + 1), calibration])
    assert len(rows.unique(dim=0)) == 40 + 40 + 32
    assert torch.equal(sampled(), rows[:40])
    assert (sampled(tokenizer=tiny_tokenizer(add_bos=True))[:, 0] == BOS).all()

    report = narrowbit.gate(reference, quantized(reference), window=16, max_tokens=64)
    assert report.cases[0].settings["seeds"] == [1]
    assert report["reference_perplexity"] < gate(reference, reference)["reference_perplexity"]


def test_only_one_windows_logits_are_held():
    reference, outputs, most_alive = model(), [], []

    def watch(module, inputs, logits):
        outputs.append(weakref.ref(logits.untyped_storage()))
        most_alive.append(sum(output() is not None for output in outputs))

    reference.lm_head.register_forward_hook(watch)
    gate(reference, reference, max_tokens=1024)
    assert len(outputs) > 64
    assert max(most_alive) == 2


def test_only_the_start_of_a_long_text_is_tokenized():
    lengths = []

    def tokenizer(text, **options):
        lengths.append(len(text))
        return {"input_ids": [len(word) for word in text.split()]}

    windows = texts.text_to_windows(tokenizer, "", "a extraordinarily " * 10**5, 4, 32)
    assert windows.flatten().tolist() == [1, 15] * 64
    assert max(lengths) < 4000


def test_a_passage_keeps_characters_whole():
    tokenizer = tiny_tokenizer()
    windows = torch.tensor([tokenizer(text)["input_ids"] for text in ("calm words", "it is 5€")])
    kl = torch.tensor([[0.0, 0, 0, 0], [1, 2, 3, 4]]).double().numpy()
    [passage] = figures.worst_passages(kl, windows, tokenizer)
    assert (passage.context, passage.tokens) == ("it is ", ("5", "", "", "€"))


def test_widened_products_are_recorded(monkeypatch):
    reference = model(dtype=torch.bfloat16)
    monkeypatch.setattr(scoring, "_has_native_products", lambda kind: False)
    assert gate(reference, reference).cases[0].settings["16-bit products"] == "widened to fp32"
    monkeypatch.setattr(scoring, "_has_native_products", lambda kind: True)
    assert "16-bit products" not in gate(reference, reference).cases[0].settings


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": "absent.txt"}, "too little text: the string 'absent.txt', which names no file,"),
        ({"max_tokens": 31}, "too little text: 31 tokens are allowed"),
        ({"window": 129}, "context holds 128"),
        ({"tokenizer": None}, "no tokenizer"),
        ({"seeds": 3}, "no use with a given text"),
        ({"seeds": [1, 2], "text": None}, "one seed"),
        ({"seeds": 0, "text": None}, "calibration's"),
        ({"dtype": "bf16"}, "is in torch.float32"),
        ({"max_kl": math.nan}, "`max_kl` is nan"),
        ({"max_tokens": True}, "`max_tokens` is True"),
        ({"steps": 4}, "`steps` is for pipelines, not language models"),
        ({"task": "video"}, "`task` video is for"),
        ({"select": "a"}, "picks cases of a suite"),
        ({"scheme": "fp8"}, "not both"),
        ({"skip": ["mlp"]}, "`skip` goes with `scheme`"),
        ({"candidate": None}, "give a candidate or `scheme`"),
        ({"candidate": model(vocab_size=288)}, "predicts 272 tokens and the candidate 288"),
        ({"candidate": tiny_model("bert")}, "the candidate is a BertModel"),
        ({"candidate": torch.nn.Linear(2, 2)}, "the candidate is a Linear"),
        ({"candidate": torch.zeros(32, 32, 3)}, "not language models with images or clips"),
    ],
)
def test_bad_input_names_the_cause(options, cause):
    reference = model()
    with pytest.raises(ValueError, match=cause):
        gate(reference, **{"candidate": reference, **options})


def test_what_cannot_be_the_reference():
    small = model(vocab_size=64, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    with pytest.raises(ValueError, match="do not belong together"):
        gate(small, small)
    with pytest.raises(ValueError, match="quantized already"):
        gate(quantized(model()), scheme="int8")
    small.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(ValueError, match="writes no text"):
        narrowbit.gate(small, small)
    with pytest.raises(TypeError, match="the reference is a dict"):
        narrowbit.gate({}, scheme="fp8")


def test_a_model_is_not_moved(cuda):
    with pytest.raises(ValueError, match="does not move it"):
        gate(model(), scheme="int8", device=cuda)
    assert gate(model().to(cuda), model(), max_kl=1e-4)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        reference = model()
    assert gate(reference, scheme="nf4")["kl_mean"] == gate(model(), scheme="nf4")["kl_mean"]


def test_a_model_that_was_quantized_in_place_is_not_its_own_reference():
    reference = model()
    with pytest.raises(ValueError, match="one quantized model"):
        gate(reference, narrowbit.quantize(reference, "nf4"))


def test_a_copy_never_runs_the_references_forward():
    reference = model()
    reference.forward = torch.compile(reference.forward, backend="eager")
    with pytest.raises(ValueError, match="a `forward` in the reference was replaced"):
        gate(reference, scheme="nf4")
