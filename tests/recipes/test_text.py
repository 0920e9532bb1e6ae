import gzip
import lzma
import os
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusezoo.recipes.data import corpus, decoding
from fusezoo.recipes.data.corpus import Corpus
from fusezoo.recipes.data.decoding import MAX_BYTES, read_text
from fusezoo.recipes.data.sources import python_reference
from fusezoo.recipes.data.windows import DataSettings, TextWindows
from fusezoo.recipes.errors import RecipeError
from tests.recipes.running import train

TEXT = "".join(f"Zeile {n}: naïve café, 第{n}行 🙂\n" for n in range(60))


def windows(path, length=9, **changes):
    settings = {"encoding": None, "url": None, "sha256": None, "batch_size": 1}
    settings |= {"val_fraction": 0.1, "val_tokens": 10**6, **changes}
    return TextWindows(DataSettings(str(path), **settings), length)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, monkeypatch, encoding, mark, line_end):
    monkeypatch.setattr(decoding, "_PIECE_BYTES", 7)  # Cuts through characters and line ends.
    (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert "".join(read_text(tmp_path / "text", None)) == TEXT


def test_windows_file_with_any_name_trains_the_same(tmp_path):
    plain, windows_file = tmp_path / "plain.txt", tmp_path / "Märchen, 第1卷 (a=b).txt"
    plain.write_text(TEXT, encoding="utf-8")
    windows_file.write_text(TEXT, encoding="utf-16", newline="\r\n")
    run = train(tmp_path / "a", f"data.path={plain}")
    assert run.losses == train(tmp_path / "b", f"data.path={windows_file}").losses
    assert run.checkpoint["vocabulary"] == "".join(sorted(set(TEXT)))


def test_legacy_encoding_can_be_named(tmp_path):
    (tmp_path / "text").write_bytes("café €\r\n".encode("cp1252"))
    assert "".join(read_text(tmp_path / "text", "cp1252")) == "café €\n"
    for wrong in ("latin-99", "base64"):
        with pytest.raises(RecipeError, match="no text encoding"):
            list(read_text(tmp_path / "text", wrong))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b" \r\n" * 999, "is empty but for white space"),
        (b"To be", "too short: it has 5 characters.*about 90"),
        (random.Random(0).randbytes(9999), "binary"),
        (np.arange(999).tobytes(), "binary"),
        (bytes(9999), "binary"),
        (gzip.compress(TEXT.encode())[:-30], "damaged gzip"),
        (lzma.compress(TEXT.encode()), "xz"),
        (b"text\n" * 2000 + b"\0", "binary.*line 2001"),
        (b"text\n" * 2000 + b"caf\xe9 au lait", "0xe9 on line 2001.*data.encoding"),
        (TEXT.encode("utf-16")[:-1], "cannot decode.*UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_names_the_cause(tmp_path, content, expected):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(RecipeError, match=expected):
        windows(tmp_path / "text")


def test_what_is_no_ordinary_file_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(MAX_BYTES + 1)
    for name, expected in [("pipe", "a pipe"), ("huge", "limit is 4 GiB")]:
        with pytest.raises(RecipeError, match=expected):
            windows(tmp_path / name)


@given(st.lists(st.text(), min_size=1), st.integers(1, 400), st.data())
def test_tokens_spell_the_text(pieces, repeats, data):
    pieces = [piece * repeats for piece in pieces] + ["end"]
    text, stored = "".join(pieces), Corpus(pieces)
    length = data.draw(st.integers(1, len(text)))
    starts = [0, data.draw(st.integers(0, len(text) - length)), len(text) - length]
    rows = ["".join(stored.vocabulary[t] for t in row) for row in stored.tokens(starts, length)]
    assert rows == [text[start : start + length] for start in starts]
    assert stored.digest == Corpus([text]).digest != Corpus([text + "."]).digest


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_IN_MEMORY_BYTES", 2**20)

    def peak(megabytes):
        (tmp_path / "text").write_bytes(TEXT.encode() * (megabytes * 2**20 // len(TEXT.encode())))
        tracemalloc.start()
        try:
            windows(tmp_path / "text")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < peak(4) + 2 * 2**20


def test_training_and_validation_do_not_overlap(tmp_path):
    (tmp_path / "text").write_text("a" * 90 + "b" * 30)
    text = windows(tmp_path / "text", val_fraction=0.25)
    starts = text.training_starts(seed=0, count=2000)
    assert set(starts.tolist()) == set(range(82))
    assert text.read(starts).unique().tolist() == [0]
    assert text.validation_starts.tolist() == [90, 98, 106]


def test_built_in_text_repeats_no_paragraph():
    paragraphs = python_reference().split("\n\n")
    assert sum(map(len, paragraphs)) > 250_000
    assert len(set(paragraphs)) == len(paragraphs)
