"""The keys under a benchmark's `check`."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from runner.config.fields import Expression, Flag, Function, Listed, Text, Tolerance, choice
from runner.config.scalars import KeyPath
from runner.config.settings import Model
from runner.errors import BadValue
from runner.units import parse_number


def covers(entry: str, output: str) -> bool:
    """Whether an entry of `check.ignore` or `check.tolerances` names an output, or something that it is part of."""
    return f"{output} ".startswith(f"{entry} ")


def _cosine(value: object) -> float:
    number = float(parse_number(value))
    if not 0 < number < 1:
        raise BadValue(f"{number:g} is not between 0 and 1. A usual value is 0.99")
    return number


class OutputTolerance(Model):
    rtol: Tolerance | None = Field(default=None, description="Replaces `check.rtol` for this output.")
    atol: Tolerance | None = Field(default=None, description="Replaces `check.atol` for this output.")


class Check(Model):
    enabled: Flag = Field(
        default=True, description="Whether the answer is checked. `check: false` is short for `enabled: false`."
    )
    expect: dict[str, Expression] = Field(
        default={},
        description="Maps a tensor, `result`, or an expression such as `y.sum()` to its right value: an expression "
        "over the inputs before the call.",
    )
    reference: Function | None = Field(
        default=None,
        description="A function, a module class or a module's factory that gives the right answer. It gets copies of "
        "the arguments.",
    )
    variant: Text | None = Field(default=None, description="The variant whose answer the other variants must give.")
    against: dict[str, Any] | None = Field(
        default=None, description="kernrig's own copy of `check.variant`. Do not set it."
    )
    weights: Annotated[str, choice("own", "shared")] = Field(
        default="own",
        description="`own` leaves a reference module or variant its own weights. `shared` gives it the code's where "
        "the names match.",
    )
    rtol: Tolerance | None = Field(
        default=None, description="The relative tolerance: a number or an expression. By default it follows the dtype."
    )
    atol: Tolerance | None = Field(
        default=None,
        description="The absolute tolerance: a number or an expression. By default it is `rtol` times the usual "
        "size of the expected values.",
    )
    tolerances: dict[str, OutputTolerance] = Field(
        default={}, description="Maps an output, such as `y`, `x.grad` or `result 1`, to its own tolerances."
    )
    cosine: Annotated[float, PlainValidator(_cosine, json_schema_input_type=float)] | None = Field(
        default=None,
        description="The least cosine similarity of each output, such as 0.99, in place of `rtol` and `atol`. The "
        "norms must agree too.",
    )
    compare: Function | None = Field(
        default=None,
        description="A function `f(actual, expected)`, in place of `rtol` and `atol`. It returns False or raises "
        "AssertionError for a wrong answer.",
    )
    ignore: Annotated[list[Text], Listed] = Field(
        default=[],
        description="What is not compared: a tensor, `x.grad`, `result`, `state`, or a part such as `result 1` or "
        "`state optimizer`.",
    )
    repeat: Flag = Field(
        default=True, description="`false` checks only the first call, for code that keeps a state on purpose."
    )

    @property
    def derived_keys(self) -> list[str]:
        """The keys of `expect` that are expressions over the outputs, and not their names."""
        return [key for key in self.expect if not key.isidentifier()]

    def written_tolerances(self) -> dict[KeyPath, float | str]:
        """Each rtol and atol that is set, by its key under `check`."""
        owners: dict[KeyPath, Model] = {(): self}
        owners |= {("tolerances", name): own for name, own in self.tolerances.items()}
        written = {(*path, key): getattr(own, key) for path, own in owners.items() for key in ("rtol", "atol")}
        return {path: value for path, value in written.items() if value is not None}

    def conflicts(self) -> Iterator[tuple[KeyPath, str]]:
        """The keys that make no sense beside the others."""
        if sum(map(bool, (self.expect, self.reference, self.variant))) != 1:
            yield (), "a check needs either `expect` or `reference`, or else `variant`"
        if self.weights == "shared" and self.expect:
            yield ("weights",), "`expect` has no weights to share. That is for a `reference` or a `variant`"
        given = [key for key in ("compare", "cosine", "rtol", "atol") if getattr(self, key) is not None]
        if len(given) > 1 and given[0] in ("compare", "cosine"):
            yield (given[1],), f"`{given[0]}` takes the place of `{given[1]}`, so give only one of them"
        for name, own in self.tolerances.items():
            if own.rtol is None and own.atol is None:
                yield ("tolerances", name), "give `rtol` or `atol`"
            elif any(covers(ignored, name) for ignored in self.ignore):
                yield ("tolerances", name), f"'{name}' is under `ignore` too"
            elif self.compare and covers("result", name):
                yield ("tolerances", name), "`compare` judges the whole result, so no part of it has a tolerance"
