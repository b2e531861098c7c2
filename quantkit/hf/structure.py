"""How any transformers model is built, found by looking at it and not from a list of families."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

REST = ""  # the name of the part that is in no block: embeddings, the last norm, the head, a vision tower


def inside(name: str, parents: Iterable[str]) -> bool:
    return any(not parent or name == parent or name.startswith(parent + ".") for parent in parents)


def language_parts(model: PreTrainedModel) -> list[str]:
    """The language model within a multimodal one, or else the whole model."""
    text = getattr(model.config, "text_config", None)
    parts = [
        name
        for name, module in model.named_modules()
        if name and text is not None and type(getattr(module, "config", None)) is type(text)
    ]
    return parts or [""]


def find_blocks(model: PreTrainedModel) -> list[str]:
    """The members of the language model's outermost lists of layers, in order."""
    language = language_parts(model)
    stacks: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.ModuleList)
            and _is_stack(module)
            and inside(name, language)
            and not inside(name, stacks)
        ):
            stacks[name] = module
    return [f"{name}.{index}" for name, stack in stacks.items() for index, _ in stack.named_children()]


def _is_stack(members: nn.ModuleList) -> bool:
    return any(
        isinstance(m, nn.Linear | Conv1D) and m is not member for member in members.children() for m in member.modules()
    )


def is_experts(module: nn.Module) -> bool:
    """Whether a module keeps a layer's experts in 3-D weights, behind transformers' common interface for that."""
    return all(hasattr(module, name) for name in ("is_transposed", "has_gate", "num_experts", "down_proj"))


def reads_weight_of(kind: type[nn.Module], child: str) -> bool:
    """Whether a module computes with a child's weight itself, as Mamba does with `self.dt_proj.weight`.

    Reading the source finds such uses on every path, also on those that only a GPU takes.
    """
    return any(child in _weights_read(base) for base in kind.__mro__ if base is not nn.Module and base is not object)


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    read = set()
    for name, method in vars(kind).items():
        if not inspect.isfunction(method) or "init" in name or "weight" not in inspect.unwrap(method).__code__.co_names:
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError):  # defined at a prompt, or with text at the margin
            continue
        for user in ast.walk(tree):
            match user:
                case ast.Attribute(attr="dtype" | "device") | ast.Call(func=ast.Name(id="isinstance")):
                    continue
            for node in ast.iter_child_nodes(user):
                match node:
                    case ast.Attribute(attr="weight", value=ast.Attribute(attr=child, value=ast.Name(id="self"))):
                        read.add(child)
    return frozenset(read)


def by_part(names: Iterable[str], blocks: Iterable[str]) -> dict[str, list[str]]:
    """The names that lie in each block, and last those in REST."""
    parts: dict[str, list[str]] = {part: [] for part in (*blocks, REST)}
    for name in names:
        parts[next(part for part in parts if inside(name, [part]))].append(name)
    return parts
