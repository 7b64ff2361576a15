"""`attn_implementation="narrowbit"` against transformers' eager attention."""

import subprocess
import sys

import pytest
import torch
import transformers

from narrowbit import ops
from tiny_models import PAD, relative_error, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("forced")
# Larger weights than the default, or attention would be near uniform and hardly matter.
SHARP = {"initializer_range": 0.1}
LIMIT = 0.08
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
DECODERS = {
    "llama": ("llama", SHARP),
    "gpt2": ("gpt2", {**SHARP, "scale_attn_by_inverse_layer_idx": True}),
    "sliding window": ("qwen2", {**SHARP, **WINDOW}),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def pair(architecture, options, device="cpu"):
    return [
        tiny_model(architecture, attn_implementation=name, **options).to(device)
        for name in ("narrowbit", "eager")
    ]


def padding(side, device, length=24):
    mask = torch.ones(2, length, dtype=torch.long, device=device)
    mask[1, :9] = 0
    return {"left": mask, "right": mask.flip(1), None: torch.ones_like(mask)}[side]


def assert_tokens_close(actual, expected):
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 2 * LIMIT
    assert errors.mean() < LIMIT


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_padding_masks(device, choices, name, side):
    ids, mask = token_ids(device=device), padding(side, device)
    ours, eager = (
        model(ids, attention_mask=mask)[0][mask.bool()]
        for model in pair(*DECODERS.get(name, ("bert", SHARP)), device)
    )
    assert_tokens_close(ours, eager)
    assert choices() == ["int8"] * 2


@pytest.mark.parametrize("path", ["int8", ""])
@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("name", ["llama", "sliding window"])
def test_a_cache_filled_in_steps(device, choices, monkeypatch, name, is_static, side, path):
    monkeypatch.setenv("NARROWBIT_ATTENTION_PATH", path)
    ours, eager = pair(*DECODERS[name], device)
    ids, mask = token_ids(device=device), padding(side, device)
    if is_static:
        cache = transformers.StaticCache(ours.config, max_cache_len=100)
    else:
        cache = transformers.DynamicCache(config=ours.config)
    steps = [
        ours(ids[:, start:stop], attention_mask=mask[:, :stop], past_key_values=cache).logits
        for start, stop in ((0, 12), (12, 13), (13, 23), (23, 24))
    ]
    expected = eager(ids, attention_mask=mask).logits
    assert_tokens_close(torch.cat(steps, 1)[mask.bool()], expected[mask.bool()])
    assert choices() == [path or "8 bits would be slower"] * 8


def test_cross_attention_and_position_bias(device, choices):
    ids, mask = token_ids(device=device), padding("right", device)
    for attention_mask in (mask, None):
        ours, eager = (
            model(ids, attention_mask, decoder_input_ids=ids[:, :10]).logits
            for model in pair("t5", {}, device)
        )
        assert_tokens_close(ours, eager)
        assert choices() == ["int8"] * 6


def test_packed_sequences_do_not_see_each_other():
    ours, eager = pair(*DECODERS["llama"])
    ids, positions = token_ids(batch=1), torch.arange(12).repeat(1, 2)
    logits = ours(ids, position_ids=positions, use_cache=False).logits
    assert_tokens_close(logits[:, 12:], eager(ids[:, 12:]).logits)


def test_a_model_that_drops_leading_queries():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "global_head_dim": 16}
    config = transformers.AutoConfig.for_model(
        "gemma4_text",
        vocab_size=272,
        vocab_size_per_layer_input=272,
        num_hidden_layers=2,
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 2,
        **sizes,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="narrowbit")
    expected = model.eval()(token_ids()).logits[:, -5:]
    assert relative_error(model(token_ids(), logits_to_keep=5).logits, expected) < 0.01


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [("doge", {"intermediate_size": 64}), ("umt5", {"d_ff": 64, "num_decoder_layers": 1})],
)
def test_a_model_that_is_causal_only_through_its_mask(architecture, sizes):
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=272, hidden_size=64, num_hidden_layers=1, **sizes
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="narrowbit").eval()
    decoder, ids = model.get_decoder(), token_ids()
    assert relative_error(decoder(ids)[0][:, :3], decoder(ids[:, :3])[0]) < LIMIT


def test_grouped_heads_are_not_repeated(monkeypatch):
    heads, attend = [], ops.attention

    def spy(*operands, **options):
        heads.append([tensor.shape[1] for tensor in operands[:3]])
        return attend(*operands, **options)

    monkeypatch.setattr(ops, "attention", spy)
    tiny_model(attn_implementation="narrowbit")(token_ids(), padding("left", "cpu"))
    assert heads == [[4, 2, 2]] * 2


def test_generate(device, choices):
    ids, mask = token_ids(device=device), padding("left", device)
    ours, eager = pair(*DECODERS["llama"], device)
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": PAD}
    result = ours.generate(ids, attention_mask=mask, max_new_tokens=4, **options)
    assert choices() == ["int8"] * 8
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    expected = eager(result.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_tokens_close(torch.stack(result.logits, 1), expected[:, -5:-1])


def test_compiles_without_graph_breaks():
    model = tiny_model(attn_implementation="narrowbit", num_hidden_layers=1, **SHARP)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    ids, mask = token_ids(), padding("left", "cpu")
    assert torch.equal(compiled(ids, mask).logits, model(ids, mask).logits)


def test_training_gets_sdpas_dropout_and_gradients(choices):
    gradients = []
    for name in ("narrowbit", "sdpa"):
        model = tiny_model(attn_implementation=name, attention_dropout=0.5).train()
        torch.manual_seed(0)
        with torch.enable_grad():
            model(token_ids(), padding("right", "cpu"), labels=token_ids()).loss.backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    assert torch.equal(*gradients)
    assert choices() == ["a gradient is needed"] * 2


@pytest.mark.parametrize(
    "option",
    [
        {"output_attentions": True},
        {"softcap": 30.0},
        {"s_aux": torch.zeros(4)},
        {"head_mask": torch.ones(4)},
        {"cu_seq_lens_q": torch.tensor([0, 12, 24])},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_be_dropped_raises(option):
    with pytest.raises(ValueError, match=f"passes `{next(iter(option))}`"):
        tiny_model(attn_implementation="narrowbit")(token_ids(), **option)


def test_a_window_without_a_mask_raises():
    with pytest.raises(ValueError, match="has a sliding window, but no mask"):
        tiny_model(attn_implementation="narrowbit")(token_ids(), sliding_window=8)


@pytest.mark.parametrize(
    "architecture", ["bloom", "gemma2", "gpt_oss", "pegasus_x", "deepseek_v32"]
)
def test_a_model_that_would_compute_something_else_is_refused(architecture):
    config = transformers.AutoConfig.for_model(architecture)
    with torch.device("meta"), pytest.raises(ValueError, match=r'"narrowbit": .*Model '):
        transformers.AutoModel.from_config(config, attn_implementation="narrowbit")


@pytest.mark.parametrize(
    "imports",
    [
        "import narrowbit; assert not {'torch', 'transformers'} & set(sys.modules)",
        "from transformers import PreTrainedModel; import narrowbit",
    ],
)
def test_importing_narrowbit_is_enough_in_either_order(imports):
    script = f"""import sys; {imports}
from transformers import AttentionInterface, AttentionMaskInterface
assert "narrowbit" in AttentionInterface() and "narrowbit" in AttentionMaskInterface()"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_transformers_that_does_not_fit_still_loads():
    script = """
import warnings
import transformers.modeling_utils
from transformers.integrations import sdpa_attention
del sdpa_attention.sdpa_attention_forward
with warnings.catch_warnings(record=True) as caught:
    import narrowbit
assert any("not available with this transformers" in str(each.message) for each in caught)"""
    subprocess.run([sys.executable, "-c", script], check=True)
