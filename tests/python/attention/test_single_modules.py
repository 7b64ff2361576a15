"""8-bit attention for some modules of a transformers model."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import narrowbit
from narrowbit._attention.drop_in import try_attention
from narrowbit._attention.models import attention_blocks, switch
from narrowbit._cli import main
from tiny_models import relative_error, tiny_model, token_ids

FIRST, SECOND, THIRD = (f"model.layers.{index}.self_attn" for index in range(3))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def reached(forced, choices):
    """Runs a model, and names the modules during whose calls the kernel ran."""

    def run(model, **options):
        names = []
        hooks = [
            module.register_forward_hook(
                lambda *_, name=name: names.extend(name for _ in choices())
            )
            for name, module in model.named_modules()
            if any(module.children())
        ]
        choices()
        model(token_ids(), **options)
        for hook in hooks:
            hook.remove()
        return names

    return run


def llama(*names):
    model = narrowbit.quantize(tiny_model(num_hidden_layers=3), "int8-weight")
    switch(model, names)
    return model


@pytest.mark.parametrize(("architecture", "count"), [("gpt2", 2), ("bert", 2), ("t5", 6)])
def test_each_module_alone(reached, architecture, count):
    options = {"decoder_input_ids": token_ids()} if architecture == "t5" else {}
    names = list(attention_blocks(tiny_model(architecture)))
    assert len(names) == count
    for name in names:
        model = tiny_model(architecture)
        switch(torch.nn.Sequential(model), [f"0.{name}"])
        assert reached(model, **options) == [name]


@pytest.mark.parametrize("padding", [0, 9])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_others_give_the_same_bits(forced, implementation, padding):
    model = tiny_model(attn_implementation=implementation, initializer_range=0.1)
    mask = torch.ones(2, 24, dtype=torch.long)
    mask[1, :padding] = 0

    def states():
        outputs = model(token_ids(), attention_mask=mask, output_hidden_states=True)
        return [state[mask.bool()] for state in outputs.hidden_states]

    before = states()
    switch(model, [SECOND])
    after = states()
    assert torch.equal(after[1], before[1])
    assert 0 < relative_error(after[2], before[2]) < 0.05


def test_kept_in_the_checkpoint_and_in_copies(reached, tmp_path):
    model = llama(FIRST, THIRD)
    narrowbit.save(model, tmp_path / "a")
    narrowbit.load(tmp_path / "a").save_pretrained(tmp_path / "b")
    for twin in (narrowbit.load(tmp_path / "b"), pickle.loads(pickle.dumps(model))):
        assert reached(twin) == [FIRST, THIRD]
    assert reached(narrowbit.load(tmp_path / "b", attn_implementation="sdpa")) == []
    assert transformers.AutoConfig.from_pretrained(tmp_path / "b")._attn_implementation is None

    twin = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    assert (reached(model), reached(twin)) == ([], [FIRST, THIRD])
    switch(twin, [FIRST, SECOND, THIRD])
    narrowbit.save(twin, tmp_path / "c")
    assert json.loads((tmp_path / "c/config.json").read_text())["narrowbit_attention"] == "int8"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({THIRD: "int8"}, f"'{THIRD}' is not an attention module"),
        ({FIRST: "fp4"}, "needs to be 'int8'"),
        ([FIRST], "needs to be 'int8'"),
    ],
)
def test_a_wrong_saved_choice_is_refused(tmp_path, capsys, saved, message):
    tiny_model(narrowbit_attention=saved).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"config\.json: narrowbit_attention.*{message}"):
        narrowbit.load(tmp_path)
    assert main(["inspect", str(tmp_path), "--json"]) != 0
    assert message in "".join(capsys.readouterr())


def test_refusals_change_nothing(reached):
    model = llama()
    with pytest.raises(ValueError, match="'lm_head' is not an attention module"):
        switch(model, [FIRST, "lm_head"])
    model.config._attn_implementation = "flex_attention"
    with pytest.raises(ValueError, match="alone, as it uses 'flex_attention'"):
        switch(model, [FIRST])
    model.config._attn_implementation = "sdpa"
    assert reached(model) == []
    assert not attention_blocks(tiny_model(attn_logit_softcapping=50.0))
    assert not attention_blocks(torch.nn.MultiheadAttention(8, 2))


def test_fused_layers_follow_it(forced, choices, caplog):
    model = narrowbit.optimize(llama(FIRST))
    for names, count in (([], 1), ([THIRD], 2)):
        switch(model, names)
        model(token_ids())  # verifies the layers that changed
        choices()
        model.generate(token_ids(), max_new_tokens=3, do_sample=False)
        assert "transformers' loop" not in caplog.text
        assert choices() == ["int8"] * count


def test_force_skips_only_the_question_of_speed():
    operands = torch.randn(3, 1, 2, 8, 16, generator=torch.Generator().manual_seed(0))
    assert try_attention(*operands, None, 0.0, False, None, False) is None
    out = try_attention(*operands, None, 0.0, False, None, False, force=True)
    assert 0 < relative_error(out, scaled_dot_product_attention(*operands)) < 0.05
    assert try_attention(*operands, None, 0.5, False, None, False, force=True) is None
