"""Reads a text file as people save them. An undeclared encoding is never guessed."""

import codecs
import os
import re
import unicodedata

_File = str | os.PathLike[str]

MAX_TEXT_BYTES = 32 * 2**20  # some 8 million tokens, of which calibration takes 8,192
MAX_SETTINGS_BYTES = 4 * 2**20  # of a plan or a suite: some 50,000 rules
MAX_MODEL_FILE_BYTES = 128 * 2**20  # an index of shards takes some 100 bytes a tensor

# UTF-32 first, as its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
_BINARY_STARTS = (b"%PDF", b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff")
LFS_POINTER = b"version https://git-lfs"
# Windows programs that convert a file twice end its lines in CR CR LF.
_OTHER_LINE_END = re.compile(r"\r\r?\n|\r")


def read_text(path: _File) -> str:
    """Returns the text without the differences that do not show in an editor."""
    lines = unicodedata.normalize("NFC", read_verbatim(path)).rstrip().split("\n")
    return "\n".join(map(str.rstrip, lines)) + "\n"


def read_verbatim(path: _File, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Returns the text with only its encoding and its line ends made uniform."""
    # Joined files have marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = _decoded(path, max_bytes)[0].replace("\ufeff", "").removesuffix("\x1a")
    if not text or text.isspace():
        raise ValueError(f"{path} holds no text")
    return _OTHER_LINE_END.sub("\n", text)


def read_model_text(path: _File) -> str:
    """For a model's files, which other packages read after us, and only as plain UTF-8."""
    text, encoding = _decoded(path, MAX_MODEL_FILE_BYTES)
    if encoding != "UTF-8" or text.startswith("\ufeff"):
        found = "starts with a byte-order mark" if encoding == "UTF-8" else f"is {encoding}"
        raise ValueError(f"{path} {found}; save it as UTF-8 without a byte-order mark")
    return text


def _decoded(path: _File, max_bytes: int) -> tuple[str, str]:
    """The text and its encoding."""
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(max_bytes + 1)
    encoding = next((name for mark, name in _MARKED_ENCODINGS if data.startswith(mark)), "UTF-8")
    if encoding == "UTF-8":
        _check_is_text(path, data)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is larger than {max_bytes >> 20} MiB, the limit for such a file")
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        is_cut = encoding != "UTF-8" or (error.end == len(data) and error.end - error.start > 1)
        raise ValueError(
            f"{path} is not valid {encoding} at line {line} (byte 0x{data[error.start]:02x}); "
            f"it probably {'is cut short' if is_cut else 'uses a legacy code page'}, "
            "so save it again as UTF-8"
        ) from None


def _check_is_text(path: _File, data: bytes) -> None:
    if data.startswith(LFS_POINTER):
        raise ValueError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    if data.startswith(rb"{\rtf"):
        kind = "rich text (RTF)"
    elif b"\0" in data or data.startswith(_BINARY_STARTS):
        kind = "UTF-16 or UTF-32 without a byte-order mark" if _is_wide(data) else "a binary file"
    else:
        return
    raise ValueError(f"{path} looks like {kind}; it must be plain text, saved as UTF-8")


def _is_wide(data: bytes) -> bool:
    """Whether most characters at the start are a printable byte beside a zero byte."""
    head = data[:4096]
    return len(re.findall(rb"[\t\n\r -~]\0", head)) * 5 > len(head)
