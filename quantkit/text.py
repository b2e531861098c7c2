"""Text for calibration and evaluation, from a file or a `datasets` name, read only as far as it is needed."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from quantkit.errors import QuantKitError, blame

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WIKITEXT = "wikitext2"
ENCODING = "utf-8-sig"
NOT_TEXT = "it is not UTF-8 text; save it as UTF-8, and unpack it if it is compressed"
NOT_RECORD = "a record holds text, or a list of chat messages with a `role` and a `content` each"
CHUNK = 2**16  # characters
MAX_RECORD = 2**26  # characters in one line or cell
TITLE_LINES = 20  # that may stand above a table's header
DELIMITERS = "\x1f,;\t|"  # the first is in no text: it stands for none, in a table of one column
MARGIN = 256  # tokens that are read past the last one wanted, since a cut can change the tokens just before it
DECODER = json.JSONDecoder(parse_constant=lambda name: None)  # pandas' empty cells come as NaN, which is no text
LIST_A_LINE = re.compile(r"\s*\[.*\][ \t]*\n\s*\[")  # JSON Lines of chats, which start as one list does
SURROGATE = re.compile("[\ud800-\udfff]")  # half an emoji, which JSON can spell and no tokenizer takes

# The fields that hold a record's text, in order of preference. Several together are a prompt and then its answer.
TEXT_FIELDS = (
    *((name,) for name in ("messages", "conversations", "conversation", "text")),
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
    *((name,) for name in ("content", "sentence", "document", "body", "code", "prompt")),
)
ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names


def read_tokens(source: str | Path, tokenizer: "PreTrainedTokenizerBase", count: int, split: str = "train") -> Tensor:
    """The source's first `count` tokens, or all of them if it has fewer, with no special tokens added.

    A plain file is one running text. Records are joined by a blank line, and chats go through the chat template.
    `split` is the one to prefer if the source is a data set that has several.
    """
    text, wanted = "", 4 * (count + MARGIN)
    with blame(source), closing(_pieces(str(source), tokenizer, split)) as pieces:
        while True:
            text += _take(pieces, wanted - len(text))
            tokens = tokenizer(text[:wanted], add_special_tokens=False, verbose=False)["input_ids"]
            if len(tokens) >= count + MARGIN or len(text) < wanted:
                break
            wanted *= 2
        if not text.strip() or not tokens:
            raise QuantKitError("it holds no text")
    return torch.tensor(tokens[:count])


def check_source(source: str | Path, split: str = "train") -> None:
    """Refuse a source that cannot be read, at the cost of its first piece."""
    with blame(source), closing(_pieces(str(source), None, split)) as pieces:
        if not any(piece.strip() for piece in pieces):
            raise QuantKitError("it holds no text")


def _take(pieces: Iterator[str], characters: int) -> str:
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece)
    return "".join(taken)


def _pieces(source: str, tokenizer: "PreTrainedTokenizerBase | None", split: str) -> Generator[str, None, None]:
    """Strings that make up the text when joined."""
    path = Path(source).expanduser()
    try:
        if path.is_file() and path.suffix.lower() not in READERS:
            yield from _plain(path)
        elif source.lower() == WIKITEXT:  # its rows are a file's lines, but for the blank ones, which were emptied
            yield from (row["text"] or " \n" for row in _dataset("Salesforce/wikitext:wikitext-2-raw-v1", split))
        else:
            records = READERS[path.suffix.lower()](path) if path.is_file() else _dataset(source, split)
            texts = (SURROGATE.sub("\ufffd", _render(record, tokenizer)).replace("\r\n", "\n") for record in records)
            for index, text in enumerate(text for text in texts if text.strip()):
                yield "\n\n" + text if index else text
    except UnicodeDecodeError:
        raise QuantKitError(NOT_TEXT) from None
    except OSError as error:
        raise QuantKitError(str(error)) from error


def _plain(path: Path) -> Iterator[str]:
    with path.open(encoding=ENCODING) as file:
        while chunk := file.read(CHUNK):
            if "\0" in chunk:
                raise QuantKitError(f"it has a NUL byte, so {NOT_TEXT}")
            yield chunk


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding=ENCODING) as file:
        while line := file.readline(MAX_RECORD):
            if len(line) == MAX_RECORD:
                raise QuantKitError(f"a line is over the limit of {MAX_RECORD:,} characters")
            yield line


def _jsonl(path: Path) -> Iterator[Any]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            with blame(f"line {number} is not JSON, and each line must be a whole record", ValueError, RecursionError):
                record = DECODER.decode(line.rstrip())
            yield record


def _json(path: Path) -> Iterator[Any]:
    """One list of records, or JSON Lines under another name."""
    with path.open(encoding=ENCODING) as file:
        text = file.read(MAX_RECORD)
    if text.lstrip().startswith("[") and not LIST_A_LINE.match(text):
        if len(text) == MAX_RECORD:
            raise QuantKitError(f"a JSON list may have {MAX_RECORD:,} characters; save more as JSON Lines")
        with blame("it is not JSON", ValueError, RecursionError):
            records = DECODER.decode(text)
        yield from records
    else:
        yield from _jsonl(path)


def _csv(path: Path) -> Iterator[Any]:
    csv.field_size_limit(MAX_RECORD)
    lines = _lines(path)
    head = list(itertools.islice(lines, TITLE_LINES))
    start, delimiter = _find_header(head)
    rows = csv.reader(itertools.chain(head[start:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = next(rows, [])
        for row in rows:
            if any(cell.strip() for cell in row[len(names) :]):
                raise QuantKitError(
                    f"line {start + rows.line_num} has more cells than the header; quote text that has commas"
                )
            yield dict(itertools.zip_longest(names, row[: len(names)]))
    except csv.Error as error:
        advice = "put quotes around a whole cell, and double those within it"
        raise QuantKitError(f"line {start + rows.line_num}: {error}; {advice}") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The first line that names a field of text, below any title, and its delimiter."""
    for index, line in enumerate(lines):
        delimiter = max(DELIMITERS, key=line.count)
        if _text_fields({_key(cell).strip('"') for cell in line.split(delimiter)}):
            return index, delimiter
    return 0, ","


def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with blame("it is not Parquet", pyarrow.ArrowException), pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=256):
            yield from batch.to_pylist()


READERS: dict[str, Callable[[Path], Iterator[Any]]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
FILE_SUFFIXES = {*READERS, ".txt", ".raw", ".md"}


def _dataset(source: str, split: str) -> Iterator[Any]:
    """`name[:config[:split]]`, streamed."""
    name, config, chosen = [*source.split(":", 2), "", ""][:3]
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or Path(name).suffix.lower() in FILE_SUFFIXES):
        raise QuantKitError("there is no such file")
    import datasets

    with blame("it is no file, and as a data set it cannot be read", Exception):
        splits = datasets.load_dataset(name, config or None, streaming=True)
        if chosen and chosen not in splits:
            raise QuantKitError(f"its splits are {', '.join(splits)}")
        preferred = [chosen, split, *(["validation"] if split == "test" else []), *splits]
        yield from splits[next(name for name in preferred if name in splits)]


def _render(record: Any, tokenizer: "PreTrainedTokenizerBase | None") -> str:
    """A record's text."""
    if record is None or isinstance(record, str | int | float):
        return "" if record is None else str(record)
    if isinstance(record, Mapping):
        return _render(_content(record), tokenizer)
    if not isinstance(record, list):
        raise QuantKitError(NOT_RECORD)
    messages = [_message(message) for message in record]
    if not messages or tokenizer is None or not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in messages)
    with blame("the model's chat template refuses a conversation", Exception):
        return str(tokenizer.apply_chat_template(messages, tokenize=False))


def _content(record: Mapping[Any, Any]) -> Any:
    """The text or the messages in a record's first field that has any."""
    fields = {_key(key): value for key, value in record.items()}
    if not (candidates := _text_fields(fields)) and fields:
        raise QuantKitError(f"found no text among the fields {', '.join(fields)[:200]}; name one `text` or `messages`")
    for names in candidates:
        *prompt, answer = values = [str(v) if isinstance(v := fields[name], int | float) else v for name in names]
        if not any(values):
            continue
        if not prompt:
            return answer
        question = prompt[0] if len(prompt) == 1 else "\n\n".join(str(part) for part in prompt if part)
        return [*_turns("user", question), *_turns("assistant", answer)]
    return None


def _turns(role: str, value: Any) -> list[Any]:
    """A prompt or an answer, which may be messages already."""
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        return value
    return [{"role": role, "content": value}] if value else []


def _text_fields(keys: Collection[str]) -> list[tuple[str, ...]]:
    return [names for names in TEXT_FIELDS if all(name in keys for name in names)]


def _key(name: object) -> str:
    return str(name).strip().lower()


def _message(message: Any) -> dict[str, str]:
    fields = {_key(key): value for key, value in message.items()} if isinstance(message, Mapping) else {}
    if not (fields.keys() & {"role", "from"} and fields.keys() & {"content", "value", "tool_calls", "function_call"}):
        raise QuantKitError(NOT_RECORD + (f", but a message has only {', '.join(fields)[:200]}" if fields else ""))
    role, content = _key(fields.get("role") or fields.get("from")), fields.get("content") or fields.get("value")
    if isinstance(content, list):  # typed parts, of which some may be images
        content = "".join(str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content)
    return {"role": ROLES.get(role, role), "content": str(content or "")}
