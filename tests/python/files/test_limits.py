"""The limits of docs/input-files.md: what is within them is read, and the rest refused unread."""

import pytest

from files.readers import READERS
from narrowbit._checkpoint.files import read_json_object
from narrowbit._parsing import parse_json, parse_toml


@pytest.mark.parametrize("kind", ["prompts", "plan", "suite"])
def test_a_file_at_the_limit_and_beyond(kind, tmp_path):
    reader = READERS[kind]
    data = reader.text.encode()
    padded = data.ljust(reader.max_mebibytes * 2**20)
    assert reader.result(tmp_path, padded) == reader.result(tmp_path, data)
    with pytest.raises(
        ValueError, match=f"{reader.name} is larger than {reader.max_mebibytes} MiB"
    ):
        reader.result(tmp_path, padded + b" ")


def test_a_huge_file_is_not_read_to_its_end(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.write("{".encode("utf-16"))
        file.truncate(2**36)  # a hole, which takes no room
    with pytest.raises(ValueError, match=r"config\.json is larger than 128 MiB"):
        read_json_object(tmp_path / "config.json")


NESTED = {
    "JSON lists": lambda depth: parse_json("file", "[" * depth + "]" * depth),
    "JSON objects": lambda depth: parse_json("file", '{"a":' * depth + "1" + "}" * depth),
    "TOML lists": lambda depth: parse_toml("file", "a = " + "[" * (depth - 1) + "]" * (depth - 1)),
    "TOML keys": lambda depth: parse_toml("file", ".".join("a" * depth) + " = 1"),
}


@pytest.mark.parametrize("kind", NESTED)
def test_nesting(kind):
    assert NESTED[kind](32)
    for depth in (33, 10**6):
        with pytest.raises(ValueError, match="file is nested too deeply; the limit is 32 levels"):
            NESTED[kind](depth)


@pytest.mark.parametrize(("parse", "form"), [(parse_json, '{"a": %s}'), (parse_toml, "a = %s")])
def test_long_numbers(parse, form):
    assert parse("file", form % ("9" * 100)) == {"a": 10**100 - 1}
    for digits in (101, 10**5):
        with pytest.raises(ValueError, match="file holds a number of more than 100 digits"):
            parse("file", form % ("9" * digits))
