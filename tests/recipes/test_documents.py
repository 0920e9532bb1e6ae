"""The forms that `data.path` takes, and the tokenizers."""

import gzip
import json
import shutil
import tracemalloc

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from fusezoo.recipes.data import corpus, decoding, token_file
from fusezoo.recipes.data.corpus import Corpus
from fusezoo.recipes.data.documents import find_files, read_documents
from fusezoo.recipes.data.token_file import BOUNDARY, TokenFile
from fusezoo.recipes.data.tokenizers import train_bpe
from fusezoo.recipes.data.windows import DataSettings, TextWindows
from fusezoo.recipes.errors import RecipeError
from fusezoo.recipes.run.overrides import prepare_arguments
from fusezoo.recipes.train import compose
from tests.recipes.running import DOCUMENTS, assert_identical, resume, train


def windows(path, **changes):
    settings = DataSettings(path, None, None, None, 1, 0.1, 10**6, **{"field": "text", **changes})
    return TextWindows(settings, 9)


def records(documents, field="text", **options):
    return "".join(json.dumps({"id": 1, field: text}, **options) + "\n" for text in documents)


@pytest.fixture
def forms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {f"texts/{n // 4}/é {n}.txt": text.encode() for n, text in enumerate(DOCUMENTS)}
    files |= {"texts/0/empty.txt": b"", "texts/.DS_Store": bytes(99), "texts/run/launch.json": b"{"}
    files["all.jsonl"] = files["all[1].jsonl"] = records(DOCUMENTS).encode()
    files["all1.jsonl"] = b"what the pattern would match"
    files["ALL.JSONL.GZ"] = gzip.compress(records(["", *DOCUMENTS], ensure_ascii=False).encode())
    windows_style = records(text.replace("\n", "\r\n") for text in DOCUMENTS).replace(
        "\n", "\r\n\r\n"
    )
    files["windows.ndjson"] = windows_style.encode("utf-16")
    files["body.json"] = records(DOCUMENTS, "body").rstrip().encode()
    files["last.txt.gz"] = gzip.compress(DOCUMENTS[-1].encode())
    files["most.jsonl"] = records(DOCUMENTS[:-1]).encode()
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(content)


@pytest.mark.usefixtures("forms")
@pytest.mark.parametrize(
    "arguments",
    [
        ["data.path=texts"],
        ["data.path=texts/*/*.txt"],
        ["data.path=texts/[01]/**"],
        ["data.path=[texts/0, texts/1/é 4.txt,'last.txt.gz']"],
        ["data.path=[most.jsonl,last.txt.gz]"],
        ["data.path=all[1].jsonl"],
        ["data.path=ALL.JSONL.GZ"],
        ["data.path=windows.ndjson"],
        ["data.path=body.json", "data.field=body"],
    ],
    ids=" ".join,
)
def test_every_form_gives_the_same_text(arguments, monkeypatch):
    monkeypatch.setattr(decoding, "_PIECE_BYTES", 100)
    data = compose(*prepare_arguments(arguments))["data"]
    text = windows(data["path"], field=data["field"]).corpus
    assert text.text(0, len(text)) == "\n\n".join(DOCUMENTS)


@pytest.mark.usefixtures("forms")
def test_a_run_is_the_same_in_another_form_and_keeps_its_tokenizer(tmp_path):
    settings = ("schedule.final_fraction=1", "data.vocab_size=300")
    whole = train("whole", "data.path=texts", "data.tokenizer=bpe", *settings)
    stored = tokenizers.Tokenizer.from_file("whole/tokenizer.json")
    assert stored.get_vocab_size() == whole.summary["vocabulary_size"] == 300
    assert whole.summary["tokens"] < whole.summary["characters"] / 2

    shutil.copy("whole/tokenizer.json", "mine.json")
    train(
        "cut", "data.path=all.jsonl", "data.tokenizer=mine.json", *settings, "trainer.max_steps=4"
    )
    (tmp_path / "mine.json").unlink()
    assert_identical(resume("cut", "trainer.max_steps=8", "data.path=ALL.JSONL.GZ"), whole)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"text": "cut', "Unterminated string starting at column 10"),
        ('["text"]', "expected one JSON object"),
        ('{"Text": "a", "id": 1}', r"no field 'text'; set data.field to one of \['Text', 'id'\]"),
        ('{"text": null}', "the field 'text' must be a string, got null"),
        (r'{"text": "\u0000"}', ".*NUL"),
        (r'{"text": "\ud800"}', ".*surrogates"),
        ("[" * 10**5, ""),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, expected):
    (tmp_path / "a.jsonl").write_text(records(DOCUMENTS))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(f"{records('xy')}\n{line}\n".encode()))
    with pytest.raises(RecipeError, match=f"b.jsonl.gz, line 4: {expected}"):
        windows(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "expected"), [("", "a folder with no files"), ("*.txt", "matches no file")]
)
def test_no_files_is_said(tmp_path, name, expected):
    with pytest.raises(RecipeError, match=expected):
        windows(str(tmp_path / name))


@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=7, exclude_categories=["Cc"]))))
def test_records_and_files_give_one_text(tmp_path_factory, documents):
    folder = tmp_path_factory.mktemp("documents")
    for number, text in enumerate(["first", *documents]):
        (folder / f"{number:03}.txt").write_bytes(text.encode())
    (folder / ".jsonl").write_text(records(["first", *documents]))
    texts = (
        read_documents(find_files([str(p)]), "text", None, "|") for p in (folder, folder / ".jsonl")
    )
    assert len(set(map("".join, texts))) == 1


def test_bpe_learns_nothing_from_the_validation_split(tmp_path):
    (tmp_path / "text").write_text("seen words " * 90 + "zqxj " * 21)
    text = windows(str(tmp_path / "text"), tokenizer="bpe")
    assert (len(text.tokenizer.encode(" words")), len(text.tokenizer.encode(" zqxj"))) == (1, 5)
    assert "z" not in text.tokenizer.decode(
        text.read(text.training_starts(0, 500)).unique().tolist()
    )
    assert "zqxj" in text.tokenizer.decode(text.read(text.validation_starts)[-1].tolist())


def test_cutting_a_text_into_chunks_changes_no_token(monkeypatch):
    monkeypatch.setattr(token_file, "_CHUNK", 50)
    tokenizer, text = train_bpe(DOCUMENTS, 400), Corpus([BOUNDARY.join(DOCUMENTS)])
    stored = TokenFile(tokenizer)
    stored.extend(text, 0, len(text))
    expected = tokenizer.encode("<|endoftext|>".join(DOCUMENTS))
    assert stored.tokens([0], len(stored)).tolist() == [expected]
    assert expected.count(0) == len(DOCUMENTS) - 1


def test_memory_does_not_grow_with_the_records_or_their_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_IN_MEMORY_BYTES", 2**12)
    monkeypatch.setattr(decoding, "_PIECE_BYTES", 2**12)
    monkeypatch.setattr(token_file, "_CHUNK", 2**9)
    tokenizer = train_bpe([], 257)  # One token for each byte.

    def peak(copies):
        path = tmp_path / "records.jsonl"
        path.write_text(records(DOCUMENTS * copies))
        tracemalloc.start()
        try:
            text = Corpus(read_documents([path], "text", None, BOUNDARY))
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.reset_peak()
            TokenFile(tokenizer).extend(text, 0, len(text))
            return max(held, tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    assert peak(150) < peak(20) + 2**17
