import codecs
import gzip
import unicodedata

import pytest

from narrowbit import _text_file
from narrowbit._text_file import read_text

TEXT = "First line\n\nCafé “quoted” costs 5 €\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT[:12].encode("utf-8-sig") + TEXT[12:].encode("utf-8-sig"),
        TEXT.encode() + b"\x1a",
        TEXT.rstrip().encode(),
        TEXT.replace("\n", " \t\n").encode() + b"\n\n",
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
)
def test_gives_the_clean_text(data, tmp_path):
    (tmp_path / "text").write_bytes(data)
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("cp1252"), r"line 3 \(byte 0xe9\).*legacy code page"),
        (TEXT.encode("utf-16-le"), "UTF-16 or UTF-32 without a byte-order mark"),
        (TEXT.encode("utf-16-be"), "UTF-16 or UTF-32 without a byte-order mark"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16.*cut short"),
        (gzip.compress(TEXT.encode(), mtime=0), "a binary file"),
        (b"%PDF-1.7\n", "a binary file"),
        (bytes(range(256)), "a binary file"),
        (b"", "holds no text"),
        (" \r\n".encode("utf-8-sig"), "holds no text"),
        (b"x" * 1001, "is larger than"),
    ],
)
def test_names_the_cause(data, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(_text_file, "MAX_BYTES", 1000)
    (tmp_path / "sample.txt").write_bytes(data)
    with pytest.raises(ValueError, match=rf"sample\.txt .*{cause}"):
        read_text(tmp_path / "sample.txt")
