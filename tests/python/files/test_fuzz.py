"""Seeded damage to plans, suites and configs gives a clear error, or just what the file says."""

import copy
import json
import math
import os
import random
import tomllib

import pytest

import narrowbit
from checkpoint import foreign
from checkpoint.support import edited_json
from files.readers import READERS
from narrowbit._checkpoint.formats import read_block
from tiny_models import tiny_model

ROUNDS = int(os.environ.get("NARROWBIT_FUZZ_ROUNDS", 300))
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 1.0, 0.5, 2**70, math.nan, math.inf),
    *("", " ", "false", "1", "int8", "*", "[", "re:(", "é\0"),
    *([], [None], [True], [[]], [1, 2], ["a"], [{}], {}, {"a": None}, {"version": 2}),
]


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def holder(content, path):
    for key in path[:-1]:
        content = content[key]
    return content


def mutated(content, chance):
    """A copy with one value replaced or dropped, or one key misspelled, and that value's path."""
    content = copy.deepcopy(content)
    path = chance.choice([*places(content)])
    parent, key = holder(content, path), path[-1]
    action = chance.random()
    if action < 0.1:
        del parent[key]
    elif action < 0.2 and isinstance(key, str):
        parent[f"{key}x"] = parent.pop(key)
    else:
        parent[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return content, path


def mistyped(text, chance):
    start = chance.randrange(len(text))
    stop = start + chance.choice([0, 0, 1, 1, 5, 40, len(text)])
    typed = chance.choice([*"\"'[]{},:=.#\\\n-0e“", "", "", text[start : start + 60] * 2])
    return text[:start] + typed + text[stop:]


def as_toml(value):
    if isinstance(value, dict):
        pairs = (f"{key} = {as_toml(own)}" for key, own in value.items() if own is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def result_or_none(reader, folder, text):
    try:
        return reader.result(folder, text.encode())
    except ValueError as error:
        message = str(error)
    assert message.startswith(str(folder / reader.name)), message
    assert "\n" not in message
    assert len(message) < 900
    return None


def test_a_plan_that_is_read_says_what_its_file_says(tmp_path):
    reader, chance, read = READERS["plan"], random.Random(1), 0
    for _ in range(ROUNDS):
        changed = json.dumps(mutated(json.loads(reader.text), chance)[0])
        for text in (changed, mistyped(reader.text, chance)):
            if plan := result_or_none(reader, tmp_path, text):
                said = {"attention": [], "skip": [], "calibration": None} | json.loads(text)
                if said["calibration"] is not None:
                    said["calibration"].setdefault("sha256", "")
                # As text, in which true is not 1.
                assert len({json.dumps(one, sort_keys=True) for one in (plan.to_dict(), said)}) == 1
                read += 1
    assert 0.1 * ROUNDS < read < ROUNDS


def assert_stands_for(key, read, written, folder):
    if key in ("size", "dtype") and isinstance(written, str):
        return  # which have a spelling of their own
    if isinstance(read, list | tuple):
        written = written if isinstance(written, list) else [written]
        for own, given in zip(read, written, strict=True):
            assert_stands_for(key, own, given, folder)
    elif isinstance(written, str):
        assert str(read) in (written, str(folder / written)), key
    else:
        assert read == written, key
        assert isinstance(read, bool) == isinstance(written, bool), key


def test_a_suite_that_is_read_says_what_its_file_says(tmp_path):
    reader, chance, read = READERS["suite"], random.Random(2), 0
    for _ in range(ROUNDS):
        content = mutated(tomllib.loads(reader.text), chance)[0]
        changed = "\n".join(f"{key} = {as_toml(own)}" for key, own in content.items())
        for text in (changed, mistyped(reader.text, chance)):
            if cases := result_or_none(reader, tmp_path, text):
                said = tomllib.loads(text)
                assert said.keys() <= {"version", "defaults", "case"}
                for case, table in zip(cases, said["case"], strict=True):
                    found = {"offload": False, "noise_floor": False, "full_resolution": False}
                    found |= vars(case) | case.options
                    for key, written in table.items():
                        assert_stands_for(key, found[key], written, tmp_path)
                read += 1
    assert 0.1 * ROUNDS < read < 1.2 * ROUNDS


def test_a_quantization_block_is_read_or_refused_by_name():
    chance, messages = random.Random(3), []
    for _ in range(10 * ROUNDS):
        block = mutated(chance.choice([*foreign.VARIANTS.values()]).block, chance)[0]
        try:
            read_block(block, "config.json")
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > ROUNDS
    assert all(message.startswith("config.json: quantization_config: ") for message in messages)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_checkpoint_loads_or_is_refused_by_name(name, tmp_path):
    foreign.write(foreign.VARIANTS["gptq"], tmp_path)
    clean = {"eos_token_id": [2, 3], "do_sample": True, "temperature": 0.5, "max_new_tokens": 9}
    file, chance, messages = tmp_path / name, random.Random(4), []
    clean = json.loads(file.read_text()) if file.exists() else clean
    for _ in range(ROUNDS // 10):
        file.write_text(json.dumps(mutated(clean, chance)[0]))
        try:
            narrowbit.load(tmp_path)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if not message.startswith(str(tmp_path))] == []


@pytest.mark.parametrize(
    ("role", "key", "value"),
    [
        ("input_tensors", "is_dynamic", "false"),
        ("input_tensors", "symmetric", "false"),
        ("weight", "ch_axis", False),
    ],
)
def test_a_switch_is_no_string_and_no_number(role, key, value, tmp_path):
    foreign.write(foreign.VARIANTS["quark asymmetric tokens"], tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        config["quantization_config"]["global_quant_config"][role][key] = value
    with pytest.raises(ValueError, match=rf"config\.json: .*{role}\.{key} {value!r} is not"):
        narrowbit.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": "LlamaForCausalLM"}, "must list class names"),
        ({"architectures": [None]}, "must list class names"),
        ({"dtype": 16}, "dtype is 16"),
        ({"pad_token_id": 999}, "describes no model.*Padding_idx"),
        ({"attn_implementation": True}, "describes no model"),
        ({"num_hidden_layers": 10_001}, "num_hidden_layers is 10001, but the limit is 10,000"),
        ({"text_config": {"n_layer": 2**70}}, "n_layer is .* the limit"),
        ({"rope_theta": True}, "rope_theta is true, but must be a number"),
        ({"rope_parameters": {"rope_type": "linear", "factor": True}}, "factor is true"),
        ({"partial_rotary_factor": False}, "partial_rotary_factor is false"),
    ],
)
def test_values_on_which_transformers_trips_or_hangs(change, cause, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        config.update(change)
    with pytest.raises(ValueError, match=rf"config\.json.*{cause}"):
        narrowbit.load(tmp_path)
