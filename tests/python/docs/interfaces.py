"""Checks what the manual writes against the real command line, signatures and build files."""

import ast
import inspect
import re
import tomllib

import typer

from docs.manual import ROOT
from narrowbit._cli.app import app

COMMANDS = typer.main.get_command(app).commands


def flags_of(command):
    return {flag for option in COMMANDS[command].params for flag in option.opts if flag[0] == "-"}


def check_command(words):
    """`words` follow `narrowbit`."""
    COMMANDS[words[0]].make_context(words[0], list(words[1:]))


def check_calls(code):
    """Runs only the imports of Python `code`, and fits each call of theirs to its signature."""
    tree, names = ast.parse(code), {}
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "imports", "exec"), names)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func)
        if function.partition(".")[0] in names:
            keywords = {keyword.arg: None for keyword in call.keywords}
            inspect.signature(eval(function, names)).bind(*call.args, **keywords)


def check_script(words):
    """For a script whose `main` takes its arguments. It is not imported."""
    tree = ast.parse((ROOT / words[0]).read_text())
    [main] = (node for node in tree.body if getattr(node, "name", None) == "main")
    assert len(words) - 1 == len(main.args.args)


def check_make(words):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {word for word in words if "=" not in word} <= set(targets)


def check_pip(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for named in re.findall(r"\[(.+?)\]", " ".join(words)):
        assert set(named.split(",")) <= extras["optional-dependencies"].keys()


def check_cmake(words):
    if "-S" in words:
        assert (ROOT / words[words.index("-S") + 1] / "CMakeLists.txt").is_file()
    for option in re.findall(r"-D(NARROWBIT_\w+)", " ".join(words)):
        assert option in (ROOT / "CMakeLists.txt").read_text()


def check_pytest(words):
    paths = [word for word in words if word.startswith("tests/")]
    assert paths
    assert all((ROOT / path).exists() for path in paths)


def check_torchrun(words):
    from torch.distributed.run import parse_args

    parse_args(list(words))
