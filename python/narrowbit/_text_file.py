"""Reads a text file as people save them. An undeclared encoding is never guessed."""

import codecs
import re
import unicodedata
from pathlib import Path

# UTF-32 first, as its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
_BINARY_STARTS = (b"%PDF", b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\x89PNG", b"\xff\xd8\xff")
# Calibration reads some 40 kB, but the whole text is tokenized to choose them.
MAX_BYTES = 32 * 2**20


def read_text(path: Path) -> str:
    """Returns the text without the differences that do not show in an editor."""
    lines = unicodedata.normalize("NFC", read_verbatim(path)).rstrip().split("\n")
    return "".join(f"{line.rstrip()}\n" for line in lines)


def read_verbatim(path: Path) -> str:
    """Returns the text with only its encoding and its line ends made uniform."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    encoding = next((name for mark, name in _MARKED_ENCODINGS if data.startswith(mark)), "UTF-8")
    if encoding == "UTF-8" and (b"\0" in data or data.startswith(_BINARY_STARTS)):
        kind = "UTF-16 or UTF-32 without a byte-order mark" if _is_wide(data) else "a binary file"
        raise ValueError(f"{path} looks like {kind}; it must be plain text, saved as UTF-8")
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB; a sample of it is enough")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = "uses a legacy code page" if encoding == "UTF-8" else "is cut short"
        raise ValueError(
            f"{path} is not valid {encoding} at line {line} (byte 0x{data[error.start]:02x}); "
            f"it probably {cause}, so save it again as UTF-8"
        ) from None
    # Joined files have marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")).removesuffix("\x1a")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text


def _is_wide(data: bytes) -> bool:
    """Whether most characters at the start are a printable byte beside a zero byte."""
    head = data[:4096]
    return len(re.findall(rb"[\t\n\r -~]\0", head)) * 5 > len(head)
