"""Numbers, sizes, durations, ranges and lists of ranks as people write them, and back to text."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

from runner.errors import BadValue, shorten

Scalar = bool | int | float | str
AxisValue = Scalar | tuple[Scalar | tuple[Scalar, ...], ...]  # a list, such as a shape, is held as a tuple

WHOLE_WORLD = "all"  # in place of a list of ranks
_MAX_RANGE_VALUES = 1_000_000
_MAX_MULTIPLICATIONS = 1_000
_MAX_MAGNITUDE = 2**128
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_DECIMAL = r"(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?"
SIZE_PATTERN = rf"({_DECIMAL}) ?(b|[kmgt](?:i?b|i)?)"
_FLAGS = re.IGNORECASE | re.ASCII
_SIZE = re.compile(SIZE_PATTERN, _FLAGS)
_NUMBER = re.compile(rf"[+-]?{_DECIMAL}", _FLAGS)
_HEX = re.compile(r"0x[0-9a-f]{1,32}", _FLAGS)
_DURATION = re.compile(rf"([+-]?{_DECIMAL}) ?(ns|us|ms|s|sec|min|m|h)?", _FLAGS)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_RANGE = re.compile(r"(?P<first>[^:]+?)\s*\.\.\s*(?P<last>[^:]+?)(?:\s*:\s*(?P<step>.*))?")
_RANK_SPAN = re.compile(r"(\d{1,6})(?:-(\d{1,6})(?::([1-9]\d{0,5}))?)?")


class Value(NamedTuple):
    """An axis value, and the text that stands for it in names and tables."""

    value: AxisValue
    label: str


def _parse_exact(text: str) -> Fraction | None:
    """Parse a number, a size, or a product or power of those. Fractions keep `0.1..0.3:+0.1` exact."""
    if len(text) > 100:
        return None
    product = Fraction(1)
    for factor in re.split(r"(?<!\*)\*(?!\*)", text):
        base, is_power, exponent = (part.strip() for part in factor.partition("**"))
        if size := _SIZE.fullmatch(base):
            number = Fraction(size[1]) * 1024 ** _POWERS[size[2].lower().rstrip("b").rstrip("i")]
        elif _NUMBER.fullmatch(base):
            number = Fraction(base)
        elif _HEX.fullmatch(base):
            number = Fraction(int(base, 16))
        else:
            return None
        if is_power:
            if not re.fullmatch(r"-?\d+", exponent, re.ASCII):
                return None
            if abs(int(exponent)) > 128 or (number == 0 and int(exponent) < 0):
                raise BadValue(f"{shorten(text)} is out of range")
            number **= int(exponent)
        product *= number
    if abs(product) > _MAX_MAGNITUDE:
        raise BadValue(f"{shorten(text)} is too large")
    return product


def _int_or_float(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)


def refuse_ambiguous(text: str) -> None:
    """Stop at text that was surely meant as a number, and would otherwise pass as a word."""
    if power := re.search(r"(?<![\w.])(\d+)\s*\^\s*(\d+)", text):
        raise BadValue(f"{shorten(text)}: '^' is not a power. Write {power[1]}**{power[2]}")
    if re.fullmatch(r"\d{1,3}(,\d{3})+\s*[A-Za-z]{0,3}", text):
        raise BadValue(
            f"{shorten(text)} could be one number or a list. Write {text.replace(',', '')}, "
            f"or [{text.replace(',', ', ')}] for several values"
        )
    if re.search("[‘’“”„]", text):
        raise BadValue(f"{shorten(text)} has typographic quotes. Use plain ' or \"")


def parse_number(value: object) -> int | float:
    """Parse a number or a size. Whole values come back as int."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = repr(value)
    if isinstance(value, str):
        if (number := _parse_exact(value.strip())) is not None:
            return _int_or_float(number)
        refuse_ambiguous(value)
    raise BadValue(f"{shorten(value)} is not a number or a size such as 1024, 1e6, 2**20 or 4MiB")


def parse_count(value: object, minimum: int = 0) -> int:
    number = parse_number(value)
    if not isinstance(number, int) or number < minimum:
        raise BadValue(f"{shorten(value)} is not a whole number of at least {minimum}")
    return number


def parse_duration(value: object) -> float:
    """Parse a duration into seconds. A bare number is seconds already."""
    text = str(value).strip().replace("µ", "u").replace("μ", "u")
    match = _DURATION.fullmatch(text) if len(text) < 100 else None
    if not match:
        raise BadValue(f"{shorten(value)} is not a duration such as 200ms, 10s or 5m")
    seconds = float(match[1]) * _SECONDS[(match[2] or "s").lower()]
    if not 0 <= seconds <= 365 * 86400:
        raise BadValue(f"{shorten(value)} is {'negative' if seconds < 0 else 'longer than a year'}")
    return seconds


def parse_fraction(value: object) -> float:
    """Parse a fraction such as `3%` or `0.03`. A bare 3 could be either 3% or 300%, so it is refused."""
    text = str(value).strip()
    number = parse_number(text.removesuffix("%"))
    if number < 0:
        raise BadValue(f"{shorten(value)} is negative")
    if text.endswith("%"):
        return number / 100
    if number >= 1:
        raise BadValue(f"{shorten(value)} is ambiguous. Write {text}% or a fraction below 1")
    return float(number)


def _parse_list(items: Sequence[Any], depth: int) -> Value:
    if depth > 1:
        raise BadValue("a value can be a list, or a list of lists, but no deeper")
    if inner := next(filter(is_range, items), None):
        raise BadValue(f"the range {shorten(inner)} stands inside a list that is one value. Give it an axis of its own")
    parsed: list[Any] = [parse_value(item, depth + 1) for item in items]
    return Value(tuple(item.value for item in parsed), f"[{','.join(item.label for item in parsed)}]")


def as_lists(value: Any) -> Any:
    """An axis value as expressions and the user's code see it."""
    return [as_lists(item) for item in value] if type(value) is tuple else value


def parse_value(value: object, depth: int = 0) -> Value:
    """Parse one axis value: a number, a size, a boolean, a list of values, or else text."""
    if type(value) is int and abs(value) <= _MAX_MAGNITUDE:  # most of a large table
        return Value(value, str(value))
    if isinstance(value, list | tuple):
        return _parse_list(value, depth)
    if not isinstance(value, Scalar):
        raise BadValue(f"{shorten(value)} is not an axis value: use a number, a size, text, a boolean or a list")
    return _parse_scalar(str(value).strip())


@lru_cache(maxsize=8192)  # a table has few distinct values, and each is read several times
def _parse_scalar(text: str) -> Value:
    if re.fullmatch(rf"'{_DECIMAL}'", text, _FLAGS):  # such as a version, which is text
        return Value(text[1:-1], text[1:-1])
    if text.lower() in ("true", "false"):
        return Value(text.lower() == "true", text.lower())
    if (number := _parse_exact(text)) is not None:
        if size := _SIZE.fullmatch(text):
            text = size[1] + size[2].upper().replace("I", "i")
        return Value(_int_or_float(number), text.replace(" ", ""))
    refuse_ambiguous(text)
    if not text:
        raise BadValue("an axis value is empty")
    if "," in text and all(_parse_exact(part.strip()) is not None for part in text.split(",")):
        raise BadValue(f"{shorten(text)} needs brackets to be a list: [{text}]")
    return Value(text, text)


def is_range(value: object) -> bool:
    """Whether a value is meant as a range, be it a valid one or not."""
    return isinstance(value, str) and ".." in value and bool(re.match(r"\s*[+-]?\.?\d", value))


class _Range(NamedTuple):
    """A range that has been checked, but not expanded."""

    first: Fraction
    last: Fraction
    step: Fraction
    adds: bool
    sized: bool  # its ends were written as sizes

    @property
    def length(self) -> int:
        """How many values it has at most."""
        if self.adds:
            return int((self.last - self.first) / self.step) + 1
        ratio = self.last / self.first
        doublings = math.log2(ratio.numerator) - math.log2(ratio.denominator)
        return int(doublings / max(math.log2(self.step), 1e-12) + 1e-9) + 1

    def numbers(self) -> Iterator[int | float]:
        number, whole = self.first, self.first.denominator == 1
        if self.adds and whole and self.step.denominator == 1:
            yield from range(int(number), math.floor(self.last) + 1, int(self.step))
            return
        while number <= self.last:
            yield (
                int(number) if whole and not self.adds else _int_or_float(number)
            )  # 1KiB..4KiB:x1.5 stays in whole bytes
            number = number + self.step if self.adds else number * self.step


@lru_cache(maxsize=8192)  # validation reads each range several times
def _read_range(text: str) -> _Range:
    refuse_ambiguous(text)
    match = _RANGE.fullmatch(text.strip()) if len(text) < 300 else None
    first, last = (_parse_exact(match["first"]), _parse_exact(match["last"])) if match else (None, None)
    if match is None or first is None or last is None:
        raise BadValue(f"{shorten(text)} is not a range such as 1KiB..1MiB, 1..64:x4 or 0..256:+64")
    sized = bool(_SIZE.fullmatch(match["first"]) or _SIZE.fullmatch(match["last"]))
    rule = (match["step"] if match["step"] is not None else "x2").lower()
    adds = rule.startswith("+")
    step = _parse_exact(rule[1:].strip()) if rule[:1] in ("+", "x", "*", "×") else None
    if step is None:
        raise BadValue(f"the step of {shorten(text)} must be a factor such as :x4 or an increment such as :+64")
    if "..." in text and (first + step if adds else first * step) > last:  # the third was read as a decimal point
        raise BadValue(f"the range {shorten(text)} has three dots. Did you mean '{text.replace('...', '..')}'?")
    if first > last:
        raise BadValue(f"the range {shorten(text)} is empty. Did you mean '{match['last']}..{match['first']}'?")
    if step <= (0 if adds else 1) or (not adds and first <= 0):
        raise BadValue(f"the range {shorten(text)} never grows. Start above 0 with a factor above 1, or step by :+N")
    parsed = _Range(first, last, step, adds, sized)
    limit = _MAX_RANGE_VALUES if adds else _MAX_MULTIPLICATIONS
    if parsed.length > limit:
        raise BadValue(f"the range {shorten(text)} has too many values; the limit is {limit:,}")
    return parsed


def outline_range(text: str) -> tuple[int, list[int | float]]:
    """How many values a range has at most, and its first two, without expanding it."""
    parsed = _read_range(text)
    return parsed.length, list(islice(parsed.numbers(), 2))


def parse_range(text: str) -> list[Value]:
    """Expand a range: `A..B` doubles, `A..B:x4` multiplies and `A..B:+64` adds. B is included when it is reached."""
    parsed = _read_range(text)
    return [
        Value(number, format_size(number) if parsed.sized and isinstance(number, int) else str(number))
        for number in dict.fromkeys(parsed.numbers())
    ]


def format_size(size_bytes: int) -> str:
    """Format a size in the largest unit that loses nothing, so that the text reads back as the same size."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size_bytes and size_bytes % 1024**power == 0:
            return f"{size_bytes // 1024**power}{unit}"
    return f"{size_bytes}B"


def format_figure(number: float) -> str:
    """Format a number to three significant digits, with no exponent for everyday magnitudes."""
    if number == 0 or not 1e-4 <= abs(number) < 1e9:
        return f"{number:.3g}"
    rounded = float(f"{number:.3g}")
    return f"{number:.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def format_time(time_us: float) -> str:
    """Format a measured time in the unit that suits it."""
    for scale, unit in ((1e6, "s"), (1e3, "ms"), (1, "µs")):
        if time_us >= scale * 0.9995:
            return f"{format_figure(time_us / scale)} {unit}"
    return f"{format_figure(time_us * 1e3)} ns"


def format_duration(seconds: float) -> str:
    """Format a setting's duration as it could be typed."""
    return f"{seconds * 1e3:g}ms" if seconds < 1 else f"{seconds:g}s"


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in `1 case` and `2 cases`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def abridged(items: Sequence[object], limit: int) -> str:
    """Join items with commas, with dots in place of those beyond the limit."""
    return ", ".join(map(str, items if len(items) <= limit else [*items[:limit], "..."]))


def format_ranks(ranks: Iterable[int], separator: str = "+") -> str:
    """Format a set of ranks as 0-3+8 or, with a stride, 0-120:8.

    That is as taskset has it, but an axis takes no comma.
    """
    ordered = sorted(ranks)
    strides = {later - earlier for earlier, later in pairwise(ordered)}
    if len(ordered) > 2 and len(strides) == 1 and (stride := strides.pop()) > 1:
        return f"{ordered[0]}-{ordered[-1]}:{stride}"
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    return separator.join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def parse_ranks(text: str) -> list[int]:
    """Parse what `format_ranks` writes."""
    ranks: set[int] = set()
    for item in text.split("+"):
        match = _RANK_SPAN.fullmatch(item.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)) if match else None
        if not span:
            raise BadValue(f"{shorten(text)} is no list of ranks such as 0-3+8 or 0-120:8")
        ranks.update(span)
    return sorted(ranks)


def fit_ranks(text: object, world_size: int) -> list[int] | None:
    """Fit a traced group's ranks into a world of any size. None is the whole world.

    A group that does not fit keeps its size as far as it can, and its ranks as far apart as they were.
    """
    if isinstance(text, list | tuple):
        text = "+".join(map(str, text))
    ranks = [] if text == WHOLE_WORLD else parse_ranks(str(text))
    if not ranks or len(ranks) >= world_size:
        return None
    if ranks[-1] < world_size:
        return ranks
    stride = max(1, min((ranks[-1] - ranks[0]) // max(1, len(ranks) - 1), world_size // len(ranks)))
    return list(range(0, stride * len(ranks), stride))
