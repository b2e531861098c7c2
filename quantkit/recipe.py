"""What to do to which layer. A bad recipe is refused before any work."""

import difflib
import math
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol, Self

import yaml

from quantkit.errors import QuantKitError, blame
from quantkit.formats import FORMATS, Format, Shape, get_format

DENSE = "dense"  # in place of a format: leave the layer as it is
METHODS = ("auto", "gptq", "awq", "rtn")
EFFORTS = ("fast", "default", "best")
ROLES = {"head": "output head", "embeddings": "token embeddings"}  # layers with a key of their own
UPGRADES = get_format("int4"), get_format("int8")
MAX_BYTES = 2**20
OPTIONS = frozenset(field.name for kind in FORMATS.values() for field in fields(kind))


class Candidate(Protocol):
    """A layer, as a recipe sees it."""

    @property
    def shape(self) -> Shape: ...

    @property
    def role(self) -> str | None:
        """The recipe's key for this kind of layer, such as "head". Such a layer is quantised only through that key."""

    @property
    def obstacle(self) -> str | None:
        """Why the layer has to stay dense, if it does."""

    @property
    def origin(self) -> str | None:
        """The layer whose matrix this one shares, as a tied head does. Only that layer is in a plan."""


@dataclass(frozen=True)
class Rule:
    layers: str  # a glob
    format: Format | None  # None: dense


@dataclass(frozen=True)
class Plan:
    """A recipe, resolved for one model."""

    formats: dict[str, Format]  # by layer name
    dense: dict[str, str]  # why each other layer stays as it is
    choices: dict[str, list[Format]]  # under a budget of bits: what each layer that no rule fixes may take


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each layer takes the format of the first rule that matches it, or else `format`."""

    format: Format
    rules: tuple[Rule, ...] = ()
    skip: tuple[str, ...] = ()  # globs that come before every rule
    head: Format | None = None
    embeddings: Format | None = None
    bits: float | None = None  # a weight, on average; what `format` leaves of it goes to the most sensitive layers
    upgrades: tuple[Format, ...] = UPGRADES  # the formats that those may take
    method: str = "auto"
    effort: str = "default"
    calibration: str | None = None  # a file or a `datasets` name
    calibration_tokens: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise QuantKitError(f"unknown method {self.method!r}; choose from {', '.join(METHODS)}")
        if self.method == "rtn" and (self.calibration or self.calibration_tokens):
            raise QuantKitError("the method rtn uses no data; leave out the calibration, or choose another method")
        if self.effort not in EFFORTS:
            raise QuantKitError(f"unknown effort {self.effort!r}; choose from {', '.join(EFFORTS)}")
        if not isinstance(self.calibration, str | None):
            raise QuantKitError(f"calibration must be a file or a data set's name, not {self.calibration!r}")
        if self.calibration_tokens is not None:
            _check_whole("calibration_tokens", self.calibration_tokens, 1, 2**28)
        if self.bits is not None and not (type(self.bits) in (int, float) and 1 <= self.bits <= 32):
            raise QuantKitError(f"bits must be a number from 1 to 32, such as 3.8, not {self.bits!r}")
        _check_whole("seed", self.seed, 0, 2**32 - 1)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """`settings` holds this class's fields, and beside them the options of `format`."""
        _check_keys(settings, {field.name for field in fields(cls)} | OPTIONS)
        given = {key: value for key, value in settings.items() if value is not None and key not in OPTIONS}
        options = {key: value for key, value in settings.items() if key in OPTIONS}
        format = _format({"format": given.get("format", "lut3")} | options)
        if format is None:
            raise QuantKitError(f"the main format cannot be {DENSE}; name the layers to leave alone under skip")
        given |= {key: str(given[key]).lower() for key in ("method", "effort") if key in given}
        given |= {"format": format} | {role: _format(given.get(role, DENSE)) for role in ROLES}
        given["upgrades"] = tuple(filter(None, map(_format, _listed(given.get("upgrades", UPGRADES)))))
        given["skip"] = tuple(_glob(glob) for glob in _listed(given.get("skip", [])))
        given["rules"] = tuple(rule for entry in _listed(given.get("rules", [])) for rule in _rules(entry))
        return cls(**given)

    @classmethod
    def from_file(cls, path: Path, **overrides: Any) -> Self:
        """Read YAML or JSON. `overrides` replace the file's settings, but `skip` adds to them.

        Another `format` does not inherit the options of the file's.
        """
        with blame(path, OSError, yaml.YAMLError, RecursionError, ValueError):
            settings = _read_settings(path)
            if isinstance(text := settings.get("calibration"), str) and text and (path.parent / text).exists():
                settings["calibration"] = str(path.parent / text)
            recipe = cls.from_dict(settings)
        if str(overrides.get("format", recipe.format.name)).lower() != recipe.format.name:
            settings = {key: value for key, value in settings.items() if key not in OPTIONS}
        skip = [*recipe.skip, *overrides.get("skip", ())]
        return cls.from_dict(settings | overrides | {"skip": skip})

    def to_dict(self) -> dict[str, Any]:
        """JSON for which `from_dict` gives this recipe."""
        rules = [{"layers": rule.layers} | _spec(rule.format) for rule in self.rules]
        nested = {"rules": rules, "skip": list(self.skip)} | {role: _spec(getattr(self, role)) for role in ROLES}
        settings = {field.name: getattr(self, field.name) for field in fields(self)} | nested | self.format.spec()
        settings["upgrades"] = [format.spec() for format in self.upgrades]
        return {key: value for key, value in settings.items() if self.bits or key not in ("bits", "upgrades")}

    def to_record(self) -> dict[str, Any]:
        """`to_dict` for a checkpoint that others will read: it does not tell where the user keeps files."""
        local = self.calibration and Path(self.calibration.partition(":")[0]).expanduser().exists()
        return self.to_dict() | ({"calibration": Path(str(self.calibration)).name} if local else {})

    def resolve(self, layers: Mapping[str, Candidate], modules: Collection[str] = ()) -> Plan:
        """Choose each layer's format. `modules` names what else the model has, which it is no mistake to skip."""
        for glob in self.skip:
            if not any(matches(glob, name) for name in (*layers, *modules)):
                raise QuantKitError(f"skip: {glob!r} matches no layer{_hint(glob, _parts(layers))}")
        ordinary = [name for name, layer in layers.items() if not layer.role and not layer.obstacle]
        for rule in self.rules:
            if not any(matches(rule.layers, name) for name in (ordinary if rule.format else (*layers, *modules))):
                hint = _hint(rule.layers, _parts(ordinary))
                raise QuantKitError(f"rules: {rule.layers!r} matches no layer that rules can quantise{hint}")
        for role, words in ROLES.items():
            if getattr(self, role) and not any(layer.role == role for layer in layers.values()):
                raise QuantKitError(f"this model has no {words} to quantise")

        choices = {name: self._choose(name, layer) for name, layer in layers.items()}
        for origin in {layer.origin for layer in layers.values() if layer.origin}:
            self._tie(choices, {n: layer for n, layer in layers.items() if origin in (n, layer.origin)}, origin)
        formats = {name: choice for name, choice in choices.items() if isinstance(choice, Format)}
        if not formats:
            raise QuantKitError("no layer is left to quantise")
        dense = {name: choice for name, choice in choices.items() if isinstance(choice, str)}
        return Plan(formats, dense, self._choices(layers, formats) if self.bits else {})

    def _choices(self, layers: Mapping[str, Candidate], formats: Mapping[str, Format]) -> dict[str, list[Format]]:
        choices = {
            name: [format.for_shape(layers[name].shape) for format in (self.format, *self.upgrades)]
            for name in formats
            if not layers[name].role and not any(matches(rule.layers, name) for rule in self.rules)
        }
        if not choices:
            raise QuantKitError("the rules leave no layer for bits to choose the format of")
        shapes = {name: layers[name].shape for name in formats}
        least = sum(min(f.nbytes(shapes[name]) for f in choices.get(name, [formats[name]])) for name in formats)
        if (floor := 8 * least / sum(map(math.prod, shapes.values()))) > (self.bits or 0):
            raise QuantKitError(f"bits is {self.bits}, but these formats need at least {math.ceil(floor * 1e3) / 1e3}")
        return choices

    def _choose(self, name: str, layer: Candidate) -> Format | str:
        """The layer's format, or the reason that it has none."""
        if layer.role:
            format = getattr(self, layer.role, None)
            if format is None:
                return f"the {layer.role}"
            if layer.obstacle:
                raise QuantKitError(f"cannot quantise the {layer.role}, {name}: {layer.obstacle}")
        elif layer.obstacle:
            return layer.obstacle
        else:
            format = next((rule.format for rule in self.rules if matches(rule.layers, name)), self.format)
        if format is None or any(matches(glob, name) for glob in self.skip):
            return "skipped"
        return format.for_shape(layer.shape)

    def _tie(self, choices: dict[str, Format | str], group: Mapping[str, Candidate], origin: str) -> None:
        """Layers that share a matrix are quantised together or not at all."""
        formats = {choice for name in group if isinstance(choice := choices[name], Format)}
        if len(formats) > 1:
            raise QuantKitError("this model's head and embeddings are one matrix; give them one format")
        for name, layer in group.items() if formats else ():
            if reason := "it is skipped" if any(matches(glob, name) for glob in self.skip) else layer.obstacle:
                raise QuantKitError(f"the head and the embeddings are one matrix, and {name} stays dense: {reason}")
            del choices[name]
        if formats:
            choices[origin] = formats.pop()


def matches(glob: str, name: str) -> bool:
    """A glob matches whole parts of a name: `layers.1` takes in `model.layers.1.mlp`, but not `model.layers.11`."""
    return fnmatchcase(f".{name}.", f"*.{glob}.*")


def _read_settings(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise QuantKitError(f"a recipe may have at most {MAX_BYTES:,} bytes")
    content = path.read_bytes()
    if content.removeprefix(BOM_UTF8).lstrip().startswith(b"{"):  # JSON may be indented with tabs, and YAML not
        content = content.replace(b"\t", b" ")
    try:
        settings = yaml.load(content, _RecipeLoader)
    except yaml.YAMLError:
        before, space, _ = content.partition("\N{NO-BREAK SPACE}".encode())  # as copied from a web page, and invisible
        if not space:
            raise
        line = before.count(b"\n") + 1
        raise QuantKitError(f"line {line} has a no-break space; type an ordinary one") from None
    if not isinstance(settings, dict):
        raise QuantKitError("a recipe is a set of `key: value` lines, such as `format: lut3`")
    return settings


class _RecipeLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, where YAML would keep the last, and aliases, which look like globs."""

    def fetch_alias(self) -> None:
        raise QuantKitError(
            f"line {self.line + 1}: put quotes around a glob that starts with *; a recipe has no aliases"
        )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise QuantKitError(f"line {key.start_mark.line + 1} gives {key.value} a second time")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _rules(entry: Any) -> list[Rule]:
    if not isinstance(entry, Mapping) or not {"layers", "format"} <= entry.keys():
        raise QuantKitError("each rule needs `layers` and `format`")
    format = _format({key: value for key, value in entry.items() if key != "layers"})
    return [Rule(_glob(glob), format) for glob in _listed(entry["layers"])]


def _format(spec: Any) -> Format | None:
    """From a name, or from a name and options."""
    if isinstance(spec, Format):
        return spec
    spec = spec if isinstance(spec, Mapping) else {"format": spec}
    _check_keys(spec, OPTIONS | {"format"})
    if not isinstance(spec.get("format"), str):
        raise QuantKitError(f"a format needs a name; choose from {', '.join(FORMATS)}")
    return None if spec["format"].lower() == DENSE else get_format(**spec)


def _spec(format: Format | None) -> dict[str, Any]:
    return format.spec() if format else {"format": DENSE}


def _glob(glob: Any) -> str:
    if not isinstance(glob, str) or not glob.strip(". "):
        raise QuantKitError("layers are named by text, such as 'down_proj' or 'layers.0'")
    return glob.strip(". ")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_keys(given: Iterable[Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            raise QuantKitError(f"unknown recipe key {key!r}{_hint(str(key).lower(), known)}")


def _check_whole(key: str, value: Any, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise QuantKitError(f"{key} must be a whole number from {low} to {high:,}, not {value!r}")


def _parts(names: Iterable[str]) -> set[str]:
    return {part for name in names for part in name.split(".")}


def _hint(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, sorted(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
