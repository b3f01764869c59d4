"""Reading NAME=VALUE arguments.

Hydra's grammar reads the sweep functions. Plain values are read here, since it refuses `200µs`, `~/x` and `^lo`, and
would turn `12e4567` into a number.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from runner.config.scalars import Quoted, Verbatim, mark_number_text, plain_scalar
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
_ONE_TEXT = ("output_dir", "runtime.python", "mlflow.uri", "mlflow.experiment")  # a comma there makes no list
_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\(.*\)", re.DOTALL)
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


@dataclass(frozen=True)
class Override:
    """One NAME=VALUE argument."""

    word: str  # as it was typed, with secrets redacted
    name: str  # the part before `=`
    text: str  # the part after it
    value: Any = None
    delete: bool = False
    path: tuple[str, ...] | None = None  # where it applies, if not at its name
    in_folder: bool = False  # it chooses a file from the config group of its name
    position: int = 0  # among the arguments. Those of a file's sweep are below 0
    names_cases: bool = False  # it is one value of a sweep, which the names of the job's cases show

    @property
    def key(self) -> tuple[str, ...]:
        """The key that it sets. A name that is no key of the root is an axis."""
        if self.path:
            return self.path
        parts = tuple(self.name.split("."))
        if parts[0] in ("env", "tags"):
            return tuple(self.name.split(".", 1))
        is_root = parts[0] in ROOT_KEYS or (parts[0] == "runtime" and (len(parts) > 1 or self.text.startswith("{")))
        return parts if is_root or self.in_folder else ("axes", self.name)

    @property
    def as_word(self) -> str:
        """The argument that gives just this value. Unlike `word`, it is not redacted."""
        return f"~{self.name}" if self.delete else f"{self.name}={self.text}"

    @property
    def is_for_benchmark(self) -> bool:
        """Whether it is `bench.NAME.KEY`. A mapping for a whole benchmark is not, and ranks as a file's does."""
        key = self.key
        return key[0] == "bench" and len(key) > 2 and key[2] != "variants"

    @property
    def is_for_variant(self) -> bool:
        """Whether it is `bench.NAME.variants.LABEL.KEY`."""
        key = self.key
        return key[0] == "bench" and len(key) > 4 and key[2] == "variants"

    @property
    def is_hydras(self) -> bool:
        """Whether it sets one of Hydra's own keys or groups."""
        return bool(re.match(r"hydra[./]", self.name))

    @property
    def is_group(self) -> bool:
        """Whether it chooses a config file."""
        return self.in_folder or (self.name in GROUPS and not self.text.startswith("{"))

    @property
    def is_verbatim(self) -> bool:
        """Whether its value is text exactly as typed, with no number, boolean or interpolation read into it."""
        key = self.key
        return (len(key) > 1 and key[-2] in ("env", "tags")) or key[-1] == "code"

    @property
    def is_function(self) -> bool:
        """Whether its value is one of Hydra's sweep functions, such as range(1,4)."""
        return bool(_FUNCTION.fullmatch(self.text.strip()))

    @property
    def is_sweep(self) -> bool:
        """Whether it has several values under -m."""
        try:
            return self.is_function or len(_split(self.text)) > 1
        except BadValue:  # reading its value will say what is wrong
            return False


def split_word(word: str) -> Override:
    """Split an argument into its name and its text. The value is read later, once it is known whether it is swept."""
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
    if override.delete and text and override.name in ("bench", "suite"):
        raise ConfigError(f"argument {override.word}: to leave a benchmark out, write ~bench.NAME")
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
    """The text between the quotes, or None if the text is not one quoted string."""
    match = re.fullmatch(r"""(['"])((?:\\\1|(?!\1).)*)\1""", text.strip(), re.DOTALL)
    return match[2].replace(f"\\{match[1]}", match[1]) if match else None


def _items(text: str) -> list[str]:
    """Split at the commas, and refuse one that may separate thousands."""
    if thousands := re.search(r"(?<!\d)\d+,0\d\d(?!\d)[a-zA-Z]*", text):
        refuse_ambiguous(thousands[0])
    return _split(text) if text.strip() else []


def _value(text: str, verbatim: bool = False) -> Any:
    """Read one value: a scalar, a list or a mapping."""
    stripped = text.strip()
    if (inner := _unquoted(text)) is not None:
        return Verbatim(inner) if verbatim else Quoted(inner)
    if stripped.startswith("[") and stripped.endswith("]"):
        inside = stripped[1:-1]
        items = _split(inside) if verbatim and inside.strip() else _items(inside)
        return [_value(item.strip(), verbatim) for item in items]
    if verbatim:
        return None if text == "null" else Verbatim(text)
    if stripped.startswith("{") and stripped.endswith("}"):
        pairs = [item.partition(":") for item in _items(stripped[1:-1])]
        if not all(colon for _, colon, _ in pairs):
            raise BadValue(f"{shorten(stripped)} is not a mapping such as {{m: 1, n: 2}}")
        return {name.strip(" '\""): _value(item) for name, _, item in pairs}
    return plain_scalar(stripped)


def _typed_value(text: str) -> Any:
    """Read one value, where `a,b` is the list [a, b]."""
    items = _items(text)
    return [_value(item) for item in items] if len(items) > 1 else _value(text)


def entries_of(override: Override) -> list[Override]:
    """An override whose text is a mapping as one override for each of its keys, with the values still unread."""
    text = override.text.strip()
    if override.delete or not (text.startswith("{") and text.endswith("}")):
        return [override]
    pairs = [item.partition(":") for item in _split(text[1:-1]) if item.strip()]
    if not all(colon for _, colon, _ in pairs):
        raise ConfigError(f"argument {override.name}: its value is not a mapping such as {{A: 1, B: 2}}")
    entries = [(key.strip(" '\""), value.strip()) for key, _, value in pairs]
    return [replace(override, name=f"{override.name}.{key}", text=value) for key, value in entries]


def _named(override: Override, error: Exception) -> ConfigError:
    """An error that names the argument."""
    word = override.word if len(override.word) < 300 else f"{override.word[:60]}..."
    return ConfigError(f"argument {word}: {str(error).splitlines()[0]}")


def read_value(override: Override) -> Override:
    """Read an override's text as one value. `a,b` is the list [a, b], except where text is wanted."""
    if override.delete or override.is_hydras:
        return override
    text = override.text
    try:
        if override.is_verbatim:
            return replace(override, value=_value(text, verbatim=True))
        if override.name in _ONE_TEXT:
            return replace(override, value=None if text == "null" else _unquoted(text) or text)
        return replace(override, value=mark_number_text(_typed_value(text), override.key))
    except BadValue as error:
        raise _named(override, error) from None


def _as_text(choice: Any) -> str:
    """A value that a sweep function gave, as it would be typed. Hydra has taken the quotes off "3.10"."""
    from hydra.core.override_parser.types import Transformer

    if isinstance(choice, bool):
        return str(choice).lower()
    if isinstance(choice, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", choice):
        return f"'{choice}'"
    return Transformer.str(choice)


def _function_choices(override: Override, group_options: Callable[[str], list[str]]) -> list[str]:
    """The texts of the values that one of Hydra's sweep functions gives."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    from runner.config.hydra_internals import range_of

    loader: Any = SimpleNamespace(get_group_options=lambda name, **_: group_options(name))
    try:
        parsed = OverridesParser.create(loader).parse_overrides([f"{override.name}={override.text}"])[0]
        if not parsed.is_sweep_override():
            return [parsed.get_value_element_as_str()]
        if not parsed.is_discrete_sweep():
            raise BadValue("an interval needs an optimising sweeper, such as hydra/sweeper=optuna")
        start, stop, step = range_of(parsed) if parsed.is_range_sweep() else (0, 0, 1)
        if abs(stop - start) > MAX_JOBS * abs(step):
            raise BadValue(f"a sweep can have at most {MAX_JOBS:,} jobs")
        return [str(text) for text in itertools.islice(parsed.sweep_iterator(_as_text), MAX_JOBS + 1)]
    except (HydraException, ValueError) as error:
        lines = [
            line for line in str(error).splitlines() if not line.startswith(("Error parsing override", "See http"))
        ]
        raise ConfigError(f"argument {override.word}: {' '.join(' '.join(lines).split())}") from None


def read_choices(override: Override, group_options: Callable[[str], list[str]]) -> list[Override]:
    """Read an override's text as a sweep, which gives the override once for each value."""
    if override.delete or override.is_hydras:
        return [override]
    try:
        if override.is_function:
            texts = _function_choices(override, group_options)
        elif override.is_verbatim:
            texts = _split(override.text)
        else:
            texts = _items(override.text) or [""]
    except BadValue as error:
        raise _named(override, error) from None
    if not texts:
        raise ConfigError(f"argument {override.word}: the sweep is empty, so there would be no jobs")
    choices = [read_value(replace(override, text=text)) for text in dict.fromkeys(texts)]
    return _as_one_axis(choices) if override.key[-2:-1] == ("axes",) and not override.is_verbatim else choices


def _as_one_axis(choices: list[Override]) -> list[Override]:
    """Read the swept values of an axis together, as without -m, since "3.9" is text only beside "3.10"."""
    values = [_typed_value(choice.text) for choice in choices]
    lists = [value if isinstance(value, list) else [value] for value in values]
    marked = iter(mark_number_text(list(itertools.chain(*lists)), choices[0].key))
    return [
        replace(choice, value=[next(marked) for _ in value] if isinstance(value, list) else next(marked))
        for choice, value in zip(choices, values, strict=True)
    ]


def defines_benchmarks(overrides: Sequence[Override]) -> bool:
    """Whether these overrides give whole benchmarks of their own, and speak of no others."""
    named, defined = set(), set()
    for override in overrides:
        if override.key[0] != "bench" or override.is_group:
            continue
        benches: Any = override.value
        for part in reversed(override.key[1:]):
            benches = {part: benches}
        for name, keys in benches.items() if isinstance(benches, dict) else ():
            named.add(name)
            if isinstance(keys, dict) and "kind" in keys:
                defined.add(name)
    return bool(defined) and named == defined
