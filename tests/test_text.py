import csv
import io
import json

import pytest

from quantkit import QuantKitError
from quantkit.text import read_tokens

TEXTS = ['Café, "naïve"; 日本語', "two\nlines", "NA", "x" * 600]
JOINED = "\n\n".join(TEXTS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def as_jsonl(records):
    return "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n"


def as_csv(header, rows, delimiter=","):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return buffer.getvalue()


FILES = {
    "a.txt": JOINED,
    "a.jsonl": as_jsonl([{"id": 1, "text": None}, *({"id": 1, "text": text} for text in TEXTS)]),
    "strings.jsonl": as_jsonl(TEXTS),
    "lines.json": as_jsonl({"content": text} for text in TEXTS),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "a.csv": as_csv(["id", "text"], [*enumerate(TEXTS), [], ["", ""]]),
    "semicolons.csv": as_csv(["id", " Text"], enumerate(TEXTS), ";"),
    "titled.csv": "Export of 3 May,\n\n" + as_csv(["id", "text"], enumerate(TEXTS)),
    "one column.csv": as_csv(["text"], [[text] for text in TEXTS], ";"),
    "a.tsv": as_csv(["text", "id"], [(text, 0) for text in TEXTS], "\t"),
}


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(name, content, count=10_000):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tokenizer.decode(read_tokens(path, tokenizer, count))

    return read


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_text_however_it_was_saved(read, name):
    assert read(name, FILES[name]) == JOINED
    assert read(f"mes données {name.upper()}", FILES[name].replace("\n", "\r\n").encode("utf-8-sig")) == JOINED


def test_parquet_and_data_sets(tokenizer, tmp_path):
    pytest.importorskip("datasets")
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "train.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["held out"]}), tmp_path / "test.parquet")
    assert tokenizer.decode(read_tokens(tmp_path / "train.parquet", tokenizer, 10_000)) == JOINED
    assert tokenizer.decode(read_tokens(tmp_path, tokenizer, 10_000)) == JOINED
    assert tokenizer.decode(read_tokens(tmp_path, tokenizer, 100, split="test")) == "held out"
    assert tokenizer.decode(read_tokens(f"{tmp_path}::test", tokenizer, 100)) == "held out"
    with pytest.raises(QuantKitError, match="its splits are train, test"):
        read_tokens(f"{tmp_path}::dev", tokenizer, 100)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}, CHAT[1]]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": CHAT[:1], "completion": "Hello"},
        {"instruction": "Hi", "input": float("nan"), "output": "Hello"},
        {"Messages": [{"From": "Human", "Value": "Hi"}, {"role": "Assistant", "Content": "Hello"}]},
    ],
)
def test_chats_go_through_the_template(read, record):
    assert read("chat.jsonl", json.dumps(record)) == "<s>user: Hi</s><s>assistant: Hello</s>"


@pytest.mark.parametrize(
    ("name", "records", "text"),
    [
        ("a.json", [CHAT[:1], CHAT[1:]], "<s>user: Hi</s>\n\n<s>assistant: Hello</s>"),
        ("a.jsonl", [{"question": "1 - 1?", "answer": 0}], "<s>user: 1 - 1?</s><s>assistant: 0</s>"),
        ("a.jsonl", [{"text": "cut \ud83d short"}], "cut \ufffd short"),
    ],
)
def test_odd_records_keep_their_text(read, name, records, text):
    assert read(name, "\n".join(map(json.dumps, records))) == text


@pytest.mark.parametrize(("name", "line"), [("a.txt", b"some words\n"), ("a.jsonl", b'{"text": "some words"}\n')])
def test_a_file_is_read_only_as_far_as_needed(read, name, line):
    assert read(name, line * 50_000 + b"\xff damaged", count=10) == "some words"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "holds no text"),
        ("a.txt", " \n\n", "holds no text"),
        ("a.csv", "", "holds no text"),
        ("a.csv", "text\n", "holds no text"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "words".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"tweet": "a"}', "no text among the fields tweet"),
        ("a.jsonl", '{"text": [1, 2]}', "chat messages"),
        ("a.jsonl", '[{"role": "user", "text": "Hi"}]', "a message has only role, text"),
        ("a.tsv", 'text\tid\n"Hi," he said\t1', "line 2: .*double"),
        ("a.csv", "id,text\n1,one, two", "line 2 has more cells"),
        ("a.csv", 'text\n"never closed', "end of data"),
        ("a.parquet", "words", "not Parquet"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, name, content, message):
    with pytest.raises(QuantKitError, match=f"{name}: .*{message}"):
        read(name, content)


def test_a_missing_file_is_not_looked_for_on_the_hub(tokenizer):
    with pytest.raises(QuantKitError, match="no such file"):
        read_tokens("data/missing.jsonl", tokenizer, 10)
