"""What the manual names must exist, and what is public must be in the manual."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import shlex

import pytest

import narrowbit
from docs import interfaces
from docs.manual import PAGES, ROOT

_FOLDERS = ("benchmarks", "bindings", "examples", "include", "python", "scripts", "src", "tests")
_SOURCE_SUFFIXES = {".py", ".cpp", ".hpp", ".cu", ".cuh", ".cmake", ".txt", ".sh", ".toml"}
_COMPAT = ("aiter", "axolotl", "bitsandbytes", "sageattention")

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)


@functools.cache
def sources():
    files = [path for folder in _FOLDERS for path in (ROOT / folder).rglob("*")]
    files = [path for path in files if path.suffix in _SOURCE_SUFFIXES]
    files += [ROOT / "Makefile", ROOT / "CMakeLists.txt", ROOT / ".ci" / "run"]
    return "\n".join(path.read_text(encoding="utf-8") for path in files)


def words_in(spans):
    return set(re.findall(r"[\w-]+", " ".join(spans)))


@each_page
def test_links_lead_somewhere(page):
    for link in page.links:
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        assert target.exists(), link
        assert not anchor or anchor in PAGES[target.name].sections, link


def test_the_readme_leads_to_every_page():
    linked = {link.removeprefix("docs/") for link in PAGES["README.md"].links}
    assert PAGES.keys() - linked == {"README.md"}


def test_pages_that_the_source_cites_exist():
    assert set(re.findall(r"\bdocs/([\w-]+\.md)", sources())) <= PAGES.keys()


@each_page
def test_files_and_variables_exist(page):
    for span in page.spans:
        for word in span.split():
            if word.partition("/")[0] in _FOLDERS and "/" in word:
                assert list(ROOT.glob(word)), span
        for variable in re.findall(r"\bNARROWBIT_\w+", span):
            assert re.search(rf"\b{variable}\b", sources()), span


@each_page
def test_commands_and_their_options_exist(page):
    all_flags = set().union(*map(interfaces.flags_of, interfaces.COMMANDS), ["--help"])
    for span in page.spans:
        program, *words = span.split()
        flags = {word for word in words if re.fullmatch(r"--?[a-z][\w-]*", word)} - {"--help"}
        if program == "narrowbit" and words and words[0] != "--help":
            assert flags <= interfaces.flags_of(words[0]), span
        elif program in ("make", "pip"):
            getattr(interfaces, f"check_{program}")(shlex.split(span)[1:])
        elif program.startswith("--"):
            assert program in all_flags, span


@each_page
def test_python_names_and_signatures_exist(page):
    for span in page.spans:
        found = re.fullmatch(r"([\w.]+)(?:\((.*)\))?", span)
        if not found:
            continue
        name, parameters = found.groups()
        if name.startswith(("ops.", "compat.", "Plan.")):
            name = f"narrowbit.{name}"
        elif parameters and name in narrowbit.ops.__all__:
            name = f"narrowbit.ops.{name}"
        if name.startswith("narrowbit.") and not name.endswith(".hpp"):
            function = pkgutil.resolve_name(name)
            if parameters:
                check_keywords(span, function, parameters)


def check_keywords(span, function, parameters):
    """`parameters` are a signature, or the arguments of an example."""
    real = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in real.values()):
        return
    assert set(re.findall(r"(\w+)=", parameters)) <= real.keys(), span
    if "*," in parameters:
        written = ast.parse(f"def f({parameters}): ...").body[0].args
        assert [one.arg for one in written.args + written.kwonlyargs] == list(real), span


def test_every_public_name_is_in_the_manual():
    assert set(narrowbit.__all__) <= words_in(PAGES["python.md"].spans)
    operations = PAGES["operations.md"].spans + PAGES["four-bit.md"].spans
    assert set(narrowbit.ops.__all__) <= words_in(operations)
    for library in _COMPAT:
        names = importlib.import_module(f"narrowbit.compat.{library}").__all__
        assert set(names) <= words_in(PAGES["migrating.md"].sections[library])


def test_every_command_is_in_the_manual():
    """Its options are left to `--help`."""
    page = PAGES["commands.md"]
    assert interfaces.COMMANDS.keys() <= page.sections.keys() | set(page.spans)
