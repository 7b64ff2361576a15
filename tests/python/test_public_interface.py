"""What public_interface.txt lists keeps working, and it lists every public name."""

import functools
import inspect
import re
from inspect import Parameter
from pathlib import Path

import pytest
import torch
import typer

import narrowbit
from narrowbit._checkpoint.formats import READERS, WRITERS
from narrowbit._cli import main
from narrowbit._cli.app import app
from narrowbit._nn import SCHEMES

_TEXT = Path(__file__).with_name("public_interface.txt").read_text()
_ENTRIES = re.sub(r"\n +", " ", _TEXT).splitlines()
NAMES = dict(
    re.fullmatch(r"([\w.]+)(.*)", e).groups() for e in _ENTRIES if e.startswith("narrowbit.")
)
COMMANDS = {e.split()[1]: e.split(None, 2)[2:] for e in _ENTRIES if e.startswith("narrowbit ")}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_from(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None", {"torch": torch}))


def broken_parameters(promised, actual):
    """Those for which a call that fits `promised` would fail, or mean something else."""
    places = [name for name, own in actual.parameters.items() if own.kind in POSITIONAL]

    def is_kept(place, old):
        if old.kind in VARIADIC:
            return any(own.kind == old.kind for own in actual.parameters.values())
        new = actual.parameters.get(old.name)
        return (
            new is not None
            and new.kind in (old.kind, Parameter.POSITIONAL_OR_KEYWORD)
            and (old.kind not in POSITIONAL or places.index(old.name) == place)
            and old.default in (Parameter.empty, new.default)
        )

    old = promised.parameters
    changed = [own.name for place, own in enumerate(old.values()) if not is_kept(place, own)]
    required = (own for own in actual.parameters.values() if own.default is Parameter.empty)
    return changed + [
        own.name for own in required if own.name not in old and own.kind not in VARIADIC
    ]


def uses_of(command):
    """Each way to write each of its arguments, as the list does."""
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            words = parameter.name.upper()
        else:
            words = "|".join(parameter.opts) + ("" if parameter.is_flag else " _" * parameter.nargs)
        words = words if parameter.required else f"[{words}]"
        yield f"{words}..." if parameter.multiple else words


def broken_uses(promised, actual):
    """Both are lists of `uses_of`."""

    def spellings(use):
        start, flags, end = re.fullmatch(r"(\[?)([\w|-]+)(.*)", use).groups()
        return {f"{start}{flag}{end}" for flag in flags.split("|")}

    def in_order(uses):
        return [use for use in uses if "-" not in use]

    offered = set().union(*map(spellings, actual))
    offered |= {use.removesuffix("...") for use in offered}
    offered |= {use[1:-1] for use in offered if use.endswith("]")}
    known = set().union(*map(spellings, promised))
    lost = [use for use in promised if not spellings(use) <= offered]
    pairs = zip(in_order(promised), in_order(actual), strict=False)
    moved = [old for old, new in pairs if old.strip("[]") != new.strip("[]")]
    required = [use for use in actual if use[0] != "[" and not spellings(use) & known]
    return [*dict.fromkeys(lost + moved + required)]


def split_uses(text):
    return re.findall(r"(?:\[[^]]+\]|[\w|-]+(?: _)*)(?:\.\.\.)?", text)


@pytest.mark.parametrize("name", NAMES)
def test_name_keeps_its_signature(name):
    *path, last = name.split(".")[1:]
    owner = functools.reduce(getattr, path, narrowbit)
    assert last in getattr(owner, "__dataclass_fields__", ()) or hasattr(owner, last)
    if NAMES[name]:
        actual = inspect.signature(getattr(owner, last))
        assert broken_parameters(signature_from(NAMES[name]), actual) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_command_keeps_its_arguments(name):
    actual = list(uses_of(typer.main.get_command(app).commands[name]))
    assert broken_uses(split_uses(" ".join(COMMANDS[name])), actual) == []


def test_every_exported_name_and_command_is_listed():
    compat = (getattr(narrowbit.compat, name) for name in narrowbit.compat.__all__)
    modules = (narrowbit, narrowbit.ops, *compat)
    exported = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert exported - NAMES.keys() == {"narrowbit.ops", "narrowbit.compat"}
    assert typer.main.get_command(app).commands.keys() == COMMANDS.keys()


def test_version_flag(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"narrowbit {narrowbit.__version__}\n"


def test_schemes_and_formats_keep_their_names():
    eight_bit = {f"{code}{end}" for code in ("int8", "fp8") for end in ("", "-static", "-weight")}
    assert eight_bit | {"fp8-block", "nf4", "fp4", "int4"} <= SCHEMES.keys()
    assert {"compressed-tensors", "bitsandbytes", "quark"} <= WRITERS.keys()
    assert {*WRITERS, "fp8", "gptq", "awq"} <= READERS.keys()


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ("(a, b=1, *, c=2, **more)", []),
        ("(a=0, b=1, c=2, d=3, **others)", []),
        ("(a, *, b=1, c=2, **more)", ["b"]),
        ("(a, d=3, b=1, *, c=2, **more)", ["b"]),
        ("(a, b=1, /, *, c=2, **more)", ["a", "b"]),
        ("(a, b=0, *, c, **more)", ["b", "c"]),
        ("(a, b=1, *, d)", ["c", "more", "d"]),
    ],
)
def test_what_breaks_a_signature(now, broken):
    promised = signature_from("(a, b=1, *, c=2, **more)")
    assert broken_parameters(promised, signature_from(now)) == broken


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ("A [B] [C] [--out|-o|-O _] [--skip _]... [--force] [--new _]", []),
        ("A [B] --out _ [--skip _] [--force _]", ["--out|-o _", "[--skip _]...", "[--force]"]),
        ("[B] A --out|-o _ [--skip _]... [--force]", ["A", "[B]"]),
        ("A B --out|-o _ [--skip _]... [--force] --new _", ["[B]", "B", "--new _"]),
    ],
)
def test_what_breaks_a_command(now, broken):
    promised = split_uses("A [B] --out|-o _ [--skip _]... [--force]")
    assert broken_uses(promised, split_uses(now)) == broken
