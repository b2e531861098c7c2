"""Write a checkpoint a shard at a time, so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantkit.checkpoint.shards import CONFIG, INDEX, SAFETENSORS, Shards, read_json
from quantkit.errors import QuantKitError, blame

# What goes with a model: tokenizers, templates, processors, custom code, licences, sentence-transformers' modules.
COMPANIONS = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*.py", "*.md"),
    *("LICEN[CS]E*", "[Ll]icen[cs]e*", "[Nn]otice*", "NOTICE*", "COPYING*", "additional_chat_templates/*", "[0-9]_*/*"),
)
CARD, SOURCE_CARD = "README.md", "README.source.md"


class Writer:
    """Builds the checkpoint within `<output>.partial`, adds the config that makes it a model last, and moves it out.

    That folder outlives a kill or a full disk, and a Writer with equal `settings` carries on in it.
    """

    def __init__(self, output: Path, source: Path, settings: Mapping[str, Any], overwrite: bool = False) -> None:
        check_output(output, overwrite, source)
        _companions(source)  # refuses a stray link now, and not after the work
        self.output, self.overwrite = output.resolve(), overwrite
        self.settings = json.loads(json.dumps(settings))
        self.partial = self.output.with_name(self.output.name + ".partial")
        self.folder = self.partial / "checkpoint"  # becomes the output
        self.scratch = self.partial / "scratch"  # never published
        self._state = self.scratch / "state.pt"
        self._lock = FileLock(self.partial / "quantkit.lock", timeout=0)

    def __enter__(self) -> Self:
        if {path.name for path in self.partial.glob("*")} - {self.folder.name, self.scratch.name, "quantkit.lock"}:
            raise QuantKitError(f"{self.partial} is in the way, and is no unfinished run; move it")
        self.partial.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise QuantKitError(f"another run is writing {self.output}") from None
        try:
            self._adopt()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lock.release()
        if error is None or isinstance(error, QuantKitError):  # done, or the same command would only fail again
            shutil.rmtree(self.partial, ignore_errors=True)

    def _adopt(self) -> None:
        """Take over an unfinished run, or clear away what is left of another."""
        record = self.scratch / "settings.json"
        if self._state.exists() and self.folder.exists():
            earlier = read_json(record)
            changed = [key for key in earlier | self.settings if earlier.get(key) != self.settings.get(key)]
            if not changed:
                return
            if not self.overwrite:
                raise QuantKitError(
                    f"{self.partial} holds an unfinished run with another {', '.join(changed)}; "
                    "repeat that command to finish it, or pass --overwrite to start again"
                )
        for folder in (self.scratch, self.folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        self._write_json(record, self.settings)

    def check_room(self, nbytes: int) -> None:
        """Fail now, not hours from now, if the checkpoint cannot fit."""
        needed = nbytes - sum(path.stat().st_size for path in self.folder.iterdir())
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise OSError(
                f"{self.output} needs {needed / 1e6:,.0f} MB more, and its disk has {free / 1e6:,.0f} MB free"
            )

    def shard(self, index: int, count: int) -> Path:
        return self.folder / f"model-{index + 1:05d}-of-{count:05d}.safetensors"

    def write_shard(self, index: int, count: int, tensors: Mapping[str, Tensor]) -> None:
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        try:
            self._write(self.shard(index, count), lambda path: save_file(tensors, path, {"format": "pt"}))
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(f"cannot write {self.shard(index, count)}: {error}") from error

    def save_state(self, state: Mapping[str, Any]) -> None:
        """Keep tensors and plain Python values for a later run's `load_state`."""

        def save(path: Path) -> None:
            with path.open("wb") as file:  # given a name, torch would hide a full disk in a RuntimeError
                torch.save(dict(state), file)

        self._write(self._state, save)

    def load_state(self) -> dict[str, Any] | None:
        return torch.load(self._state, "cpu", weights_only=True) if self._state.exists() else None

    def copy_companions(self, source: Path, without: Iterable[str] = ()) -> None:
        skipped = {CONFIG, *without, *([CARD] if (source / SOURCE_CARD).exists() else [])}  # the first card is kept
        for path in _companions(source):
            name = path.relative_to(source)
            if str(name) in skipped or path.name.endswith(INDEX) or path.name.startswith("."):
                continue
            target = self.folder / (SOURCE_CARD if str(name) == CARD else name)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)

    def publish(self, files: Iterable[Path], config: Mapping[str, Any], card: str | None = None) -> None:
        """Index the shards, add the config and move the folder into place."""
        shards = Shards(list(files))
        weight_map = {key: file.name for key, file in sorted(shards.file_of.items())}
        index = {"metadata": {"total_size": shards.nbytes}, "weight_map": weight_map}
        if card is not None:
            self._write(self.folder / CARD, lambda path: path.write_text(card, encoding="utf-8"))
        self._write_json(self.folder / (SAFETENSORS + INDEX), index)
        self._write_json(self.folder / CONFIG, config)

        if self.output.exists() and any(self.output.iterdir()):
            if not self.overwrite:
                raise FileExistsError(f"{self.output} appeared during the run; move it and run the command again")
            self.output.rename(self.scratch / "replaced")
        self.folder.replace(self.output)

    def _write_json(self, path: Path, content: Mapping[str, Any]) -> None:
        self._write(path, lambda path: path.write_text(json.dumps(content, indent=2) + "\n"))

    def _write(self, path: Path, write: Callable[[Path], object]) -> None:
        """A file with its final name is complete, even after a power cut."""
        draft = self.scratch / "draft"
        write(draft)
        draft.chmod(self.folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def _companions(source: Path) -> set[Path]:
    """A link in a stranger's model could point at any private file, and the copy might well be uploaded."""
    paths = {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}
    home = (source / CONFIG).resolve().parent
    for path in paths:
        target = path.resolve()
        in_hub_cache = "blobs" in target.parts
        if not (target.is_relative_to(source.resolve()) or target.parent == home or in_hub_cache):
            raise QuantKitError(f"{path} is a link out of the model's folder; put a copy in its place, or remove it")
    return paths


def check_output(output: Path, overwrite: bool, source: Path | None = None) -> None:
    """Refuse an output that would destroy something that the user did not offer."""
    with blame(f"cannot write to {output}", OSError):
        path = output.resolve()
        if source is not None and source.resolve().is_relative_to(path):
            raise QuantKitError(f"the output, {output}, would replace the source; choose another folder")
        if path.is_mount() or Path.cwd().is_relative_to(path):
            raise QuantKitError(f"the output must be a new folder; name one inside {output}")
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        if not (path / CONFIG).is_file():
            raise QuantKitError(f"{output} exists and is no model folder; choose another output")
        if not overwrite:
            raise QuantKitError(f"{output} exists; choose another output, or pass --overwrite to replace it")
