"""NAME=VALUE words. Hydra's grammar reads the sweep functions; plain values are read here, since it refuses
`200µs`, `~/x` and `^lo`, and would turn `12e4567` into a number."""

import itertools
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from runner.config.benchmark import specs_for
from runner.config.loader import Quoted, plain_scalar, settle
from runner.config.schema import Config
from runner.errors import BadValue, ConfigError, shorten
from runner.redaction import redact_argument, remember
from runner.textfiles import MAX_DEPTH
from runner.units import refuse_ambiguous

MAX_JOBS = 10_000
MAX_LENGTH = 128 * 1024  # as Linux limits an argument
_MAX_NAME_LENGTH = 250  # it is looked up as a folder too
GROUPS = ("bench", "suite", "profile")
# `runtime` alone is free for an axis of the user's, and means the root's key only in runtime.python.
ROOT_KEYS = (*(name for name in Config.model_fields if name != "runtime"), "suite", "hydra")
# Stands for "${" where that is not OmegaConf's, until interpolation is over.
LITERAL_INTERPOLATION = "\U000f0024{"
_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\(.*\)", re.DOTALL)
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


@dataclass(frozen=True)
class Override:
    word: str  # as it was typed, with secrets redacted
    name: str  # the part before `=`
    text: str  # the part after it
    value: Any = None
    delete: bool = False
    path: tuple[str, ...] | None = None  # where it applies, if not at its name
    in_folder: bool = False  # it chooses a file from the config group of its name

    @property
    def key(self) -> tuple[str, ...]:
        if self.path:
            return self.path
        parts = tuple(self.name.split("."))
        if parts[0] in ("env", "tags"):
            return tuple(self.name.split(".", 1))
        is_root = parts[0] in ROOT_KEYS or (parts[0] == "runtime" and (len(parts) > 1 or self.text.startswith("{")))
        return parts if is_root or self.in_folder else ("axes", self.name)

    @property
    def leaves(self) -> dict[tuple[str, ...], Any]:
        """Each key that it sets, with the value. A mapping sets only the keys that it has."""
        return {} if self.delete or self.is_group else _leaves(self.key, self.value)

    @property
    def is_definition(self) -> bool:
        """It gives a whole benchmark or variant as one mapping, which then ranks as a file's does."""
        key = self.key
        return key[0] == "bench" and (len(key) <= 2 or (key[2] == "variants" and len(key) <= 4))

    @property
    def is_hydras(self) -> bool:
        return bool(re.match(r"hydra[./]", self.name))

    @property
    def is_group(self) -> bool:
        return self.in_folder or (self.name in GROUPS and not self.text.startswith("{"))

    @property
    def is_verbatim(self) -> bool:
        """Text exactly as typed: no number, boolean or interpolation is read into it."""
        key = self.key
        return (len(key) > 1 and key[-2] in ("env", "tags")) or key[-1] == "code"

    @property
    def is_function(self) -> bool:
        return bool(_FUNCTION.fullmatch(self.text.strip()))


def _leaves(key: tuple[str, ...], value: Any) -> dict[tuple[str, ...], Any]:
    if not isinstance(value, dict):
        return {key: value}
    return {leaf: item for name, inner in value.items() for leaf, item in _leaves((*key, name), inner).items()}


def split_word(word: str) -> Override:
    try:
        word.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"the argument {word!a} is not valid UTF-8") from None
    name, _, text = word.partition("=")
    for part, limit in ((name, _MAX_NAME_LENGTH), (word, MAX_LENGTH)):
        if len(part) > limit:
            raise ConfigError(f"the argument {shorten(name)} is longer than the limit of {limit:,} characters")
    if name.count(".") >= MAX_DEPTH:
        raise ConfigError(f"the argument {shorten(name)} nests more than {MAX_DEPTH} levels deep")
    override = Override(redact_argument(word), name.lstrip("+~"), text, delete=name.startswith("~"))
    if not all(override.name.split(".")):
        raise ConfigError(f"the override {override.word} has an empty name. Write NAME=VALUE")
    if override.is_verbatim:
        remember({override.key[-1]: text})
    elif override.is_hydras or override.is_function:
        try:
            _split(text)  # Hydra's parser has no limit on nesting
        except BadValue as error:
            raise _named(override, error) from None
    return override


def _split(text: str, separator: str = ",") -> list[str]:
    """Split where the separator is outside quotes and brackets."""
    parts, start, quote = [], 0, ""
    expected: list[str] = []
    for index, character in enumerate(text):
        if quote:
            quote = "" if character == quote and text[index - 1] != "\\" else quote
        elif character in "'\"" and not text[index - 1 : index].isalnum():
            quote = character
        elif character in _CLOSERS:
            expected.append(_CLOSERS[character])
            if len(expected) > MAX_DEPTH:
                raise BadValue(f"the value nests more than {MAX_DEPTH} levels deep")
        elif expected and character == expected[-1]:
            expected.pop()
        elif character == separator and not expected:
            parts.append(text[start:index])
            start = index + 1
    if text.lstrip()[:1] in ("[", "{") and expected:
        raise BadValue(f"'{expected[-1]}' is missing. If the value has spaces, quote the whole argument")
    return [*parts, text[start:]]


def _unquoted(text: str) -> str | None:
    match = re.fullmatch(r"""(['"])((?:\\\1|(?!\1).)*)\1""", text.strip(), re.DOTALL)
    return match[2].replace(f"\\{match[1]}", match[1]) if match else None


def _items(text: str) -> list[str]:
    if thousands := re.search(r"(?<!\d)\d+,0\d\d(?!\d)[a-zA-Z]*", text):
        refuse_ambiguous(thousands[0])
    return _split(text) if text.strip() else []


def _value(text: str, verbatim: bool = False) -> Any:
    stripped = text.strip()
    if (inner := _unquoted(text)) is not None:
        return _text(inner) if verbatim else Quoted(inner)
    if stripped.startswith("[") and stripped.endswith("]"):
        items = (_split if verbatim else _items)(stripped[1:-1]) if stripped[1:-1].strip() else []
        return [_value(item.strip(), verbatim) for item in items]
    if verbatim:
        return None if text == "null" else _text(text)
    if stripped.startswith("{") and stripped.endswith("}"):
        pairs = [item.partition(":") for item in _items(stripped[1:-1])]
        if not all(colon for _, colon, _ in pairs):
            raise BadValue(f"{shorten(stripped)} is not a mapping such as {{m: 1, n: 2}}")
        return {name.strip(" '\""): _value(item) for name, _, item in pairs}
    return plain_scalar(stripped)


def _text(text: str) -> str:
    return text.replace("${", LITERAL_INTERPOLATION)


def _named(override: Override, error: Exception) -> ConfigError:
    word = override.word if len(override.word) < 300 else f"{override.word[:60]}..."
    return ConfigError(f"argument {word}: {str(error).splitlines()[0]}")


def read_value(override: Override) -> Override:
    """The override with its one value. `a,b` is the list [a, b], except where text is wanted."""
    if override.delete or override.is_hydras:
        return override
    text = override.text
    try:
        if override.is_verbatim:
            return replace(override, value=_value(text, verbatim=True))
        if override.name in ("output_dir", "runtime.python", "mlflow.uri", "mlflow.experiment"):
            return replace(override, value=None if text == "null" else _unquoted(text) or text)
        items = _items(text)
        value = [_value(item) for item in items] if len(items) > 1 else _value(text)
        return replace(override, value=settle(value, override.key))
    except BadValue as error:
        raise _named(override, error) from None


def _function_choices(override: Override, group_options: Callable[[str], list[str]]) -> list[str]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    from runner.config.hydra_internals import range_of

    loader: Any = type("Options", (), {"get_group_options": staticmethod(lambda name, **_: group_options(name))})
    try:
        parsed = OverridesParser.create(loader).parse_overrides([f"{override.name}={override.text}"])[0]
        if not parsed.is_sweep_override():
            return [parsed.get_value_element_as_str()]
        if not parsed.is_discrete_sweep():
            raise BadValue("an interval needs an optimising sweeper, such as hydra/sweeper=optuna")
        start, stop, step = range_of(parsed) if parsed.is_range_sweep() else (0, 0, 1)
        if abs(stop - start) > MAX_JOBS * abs(step):
            raise BadValue(f"a sweep can have at most {MAX_JOBS:,} jobs")
        return [str(choice) for choice in itertools.islice(parsed.sweep_string_iterator(), MAX_JOBS + 1)]
    except (HydraException, ValueError) as error:
        lines = [
            line for line in str(error).splitlines() if not line.startswith(("Error parsing override", "See http"))
        ]
        raise ConfigError(f"argument {override.word}: {' '.join(' '.join(lines).split())}") from None


def read_choices(override: Override, group_options: Callable[[str], list[str]]) -> list[Override]:
    """Under -m: the override once for each value that it sweeps."""
    if override.delete or override.is_hydras:
        return [override]
    try:
        if override.is_function:
            texts = _function_choices(override, group_options)
        else:
            texts = _split(override.text) if override.is_verbatim else _items(override.text) or [""]
    except BadValue as error:
        raise _named(override, error) from None
    if not texts:
        raise ConfigError(f"argument {override.word}: the sweep is empty, so there would be no jobs")
    return [read_value(replace(override, text=text)) for text in dict.fromkeys(texts)]


def _node_at(node: Any, key: Sequence[str]) -> Any:
    """None where there is none."""
    for part in key:
        is_item = isinstance(node, list) and part.isdecimal() and int(part) < len(node)
        node = node[int(part)] if is_item else node.get(part) if isinstance(node, dict) else None
    return node


def for_variants(data: dict[str, Any], override: Override) -> list[Override]:
    """The override again, for each variant whose own key would hide it. Call this before it is applied."""
    if override.key[0] != "bench" or len(override.key) < 2:
        return []
    _, name, *inner = override.key
    if not inner:  # bench.NAME={...} sets each of its keys
        given = override.value.items() if isinstance(override.value, dict) else ()
        parts = (replace(override, name=f"{override.name}.{key}", value=value) for key, value in given)
        return [copy for part in parts for copy in for_variants(data, part)]
    variants = _node_at(data, ("bench", name, "variants"))
    specs = specs_for(_node_at(data, ("bench", name)))
    alternatives = {key: other for spec in specs for key, other in spec.alternatives.items()}
    copies = []
    for label, variant in variants.items() if isinstance(variants, dict) and inner[0] != "variants" else ():
        if not isinstance(variant, dict):
            continue
        start = ("bench", name, "variants", label)
        is_alike = variant.get("kind") in (None, _node_at(data, ("bench", name, "kind")))
        has_it = _node_at(variant, inner) is not None
        has_its_place = inner[0] in variant and _node_at(variant, inner[:-1]) is not None
        if has_it or (is_alike and has_its_place and not override.delete):
            copies.append(replace(override, path=(*start, *inner)))
        for other in alternatives.get(inner[0], ()) if is_alike and override.value is not None else ():
            if other in variant:
                copies += [
                    replace(override, path=(*start, other), delete=True),
                    replace(override, path=(*start, *inner)),
                ]
    return copies


def apply(data: dict[str, Any], override: Override) -> None:
    """Set, merge or delete one key of composed data."""
    *parents, last = override.key
    node: Any = data
    try:
        for part in parents:
            if isinstance(node, list):
                node = node[int(part)]
                continue
            if not isinstance(node.get(part), dict | list):
                node[part] = {}
            node = node[part]
        place = int(last) if isinstance(node, list) else last
        if override.delete:
            del node[place]
        elif isinstance(node, dict) and isinstance(override.value, dict) and isinstance(node.get(last), dict):
            node[last] = {**node[last], **override.value}
        else:
            node[place] = deepcopy(override.value)
    except (LookupError, ValueError, AttributeError, TypeError):
        raise ConfigError(f"argument {override.word}: the config has no {override.name}") from None
