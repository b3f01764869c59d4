"""The keys of a `collective` benchmark."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from runner.collectives import BACKENDS, OPS, REDUCTIONS
from runner.config.axes import ALL_DEVICES, DEVICE_TYPES, AxisKey, axis_values, follows_world_size, read_value
from runner.config.benchmark import Benchmark, Pairing, Problems, Uses, parse_benchmark
from runner.config.fields import AxisValues, Expression, PositiveCount, Seconds, Text, choice, parse_flag, pick, word
from runner.config.settings import Model
from runner.errors import BadValue
from runner.units import Scalar, parse_count

_OP_SPELLINGS = {op.replace("_", ""): op for op in OPS}


def _op(value: Scalar) -> str:
    return _OP_SPELLINGS.get(re.sub("[_-]", "", word(value))) or pick(value, tuple(OPS))


def _reduction(value: Scalar) -> str:
    return pick({"product": "prod"}.get(word(value), value), REDUCTIONS)


def _root(value: Scalar) -> Scalar:
    return value if isinstance(value, str) else parse_count(value)  # text is an expression


def _applies(axis: str, op: str) -> bool:
    """Whether an axis means anything to an op."""
    if axis in ("size", "dtype"):
        return op != "barrier"
    return {"reduce": OPS[op].reduces, "root": OPS[op].rooted}.get(axis, True)


class Straggler(Model):
    rank: Expression = Field(description="The rank that is late, numbered in the world.")
    delay_s: Seconds = Field(alias="delay", description="How late it is at each call.")


class CollectiveBenchmark(Benchmark):
    axis_keys = {
        "op": AxisKey(_op, words=tuple(OPS), stays_a_key=True),
        "world_size": AxisKey(default=2),
        "size": AxisKey(parse_count),
        "dtype": AxisKey(default="float32"),
        "reduce": AxisKey(_reduction, "sum", REDUCTIONS),
        "root": AxisKey(_root, 0),
        "backend": AxisKey(lambda value: pick(value, BACKENDS), "auto", BACKENDS),
        "overlap": AxisKey(parse_flag, False),
    }
    default_x = "size"
    fallback_x = "world_size"  # a barrier has no size

    op: AxisValues = Field(
        default=None,
        description="The operation: `all_reduce`, `reduce`, `broadcast`, `all_gather`, `reduce_scatter`, "
        "`all_to_all`, `gather`, `scatter`, `sendrecv` or `barrier`. It is required.",
    )
    world_size: AxisValues = Field(
        default=None,
        description="The number of ranks, or `all` for one on each GPU. With `pairs` the default is `all`.",
    )
    size: AxisValues = Field(
        default=None,
        description="The bytes in the larger of one rank's two buffers. Every op but `barrier` requires it.",
    )
    dtype: AxisValues = Field(
        default=None, description="The type of the elements. A case is skipped if the backend lacks it."
    )
    reduce: AxisValues = Field(
        default=None,
        description="The reduction: `sum`, `prod`, `min`, `max` or `avg`, and on gloo also `band`, `bor` or `bxor`.",
    )
    root: AxisValues = Field(
        default=None,
        description="The root rank of `reduce`, `broadcast`, `gather` and `scatter`: a number or an expression.",
    )
    backend: AxisValues = Field(
        default=None, description="`nccl` or `gloo`. `auto` is `nccl` on GPUs and `gloo` on the CPU."
    )
    overlap: AxisValues = Field(
        default=None, description="Whether the calls of a batch are issued asynchronously and then waited for together."
    )
    group: Expression = Field(
        default=None,
        description="The ranks that take part, such as `[1, 2]`, numbered in the world. By default all do.",
    )
    split: Expression = Field(
        default=None,
        description="An expression such as `rank % 8`. Ranks with the same value form a group, and all groups run "
        "at once.",
    )
    pairs: Annotated[str, choice("hosts", "ranks")] | None = Field(
        default=None, description="`hosts` makes a case for each pair of hosts, and `ranks` one for each pair of ranks."
    )
    pair_rounds: PositiveCount | None = Field(
        default=None,
        description="Measures only this many rounds of `pairs`, and then pairs those still in doubt with healthy ones.",
    )
    weights: Expression = Field(
        default=None,
        description="For an uneven `all_to_all`: an expression for the share of `size` that rank `src` sends to "
        "rank `dst`.",
    )
    beside: Text | None = Field(
        default=None, description="A one-device benchmark whose code runs on every rank during the collective."
    )
    companion_keys: dict[str, Any] | None = Field(
        default=None, description="kernrig's own copy of `beside`. Do not set it."
    )
    straggler: Straggler | None = Field(default=None, description="Makes one rank late at each call.")

    @property
    def companion_name(self) -> str | None:
        return self.beside

    @property
    def companion(self) -> Benchmark | None:
        return parse_benchmark(self.companion_keys) if self.beside and self.companion_keys else None

    @property
    def pairing(self) -> Pairing | None:
        return Pairing(self.pairs, self.pair_rounds) if self.pairs else None

    @classmethod
    def axis_defaults(cls, written: Mapping[str, Any]) -> dict[str, Any]:
        return {"world_size": ALL_DEVICES} if written.get("pairs") else {}

    def _ops(self) -> set[str]:
        """The ops that it runs on some device."""
        written = self.axes.get("op", [row["op"] for row in self.points if "op" in row])
        if not written:
            return set()
        return {str(op.value) for device in DEVICE_TYPES for op in axis_values("op", written, device, self.axis_keys)}

    def uses_axis(self, name: str, values: Mapping[str, Any] | None = None) -> bool:
        return _applies(name, values["op"]) if values else any(_applies(name, op) for op in self._ops())

    def unshown_values(self) -> dict[str, object]:
        unshown: dict[str, object] = {
            name: self.axis_keys[name].default for name in ("reduce", "root", "backend", "overlap")
        }
        with suppress(BadValue):  # it has no op of its own, or several
            unshown["op"] = read_value("op", self.op, self.axis_keys).value
        return unshown

    def expressions(self, scalars: list[str]) -> Uses:
        yield from super().expressions(scalars)
        yield ("group",), self.group, scalars
        yield ("split",), self.split, [*scalars, "rank", "local_rank", "host"]
        yield ("weights",), self.weights, [*scalars, "src", "dst"]
        yield ("straggler", "rank"), self.straggler and self.straggler.rank, scalars

    def problems(self) -> Problems:
        ops = self._ops()
        if not ops:
            yield (), f"a collective needs `op`: one of {', '.join(OPS)}"
        elif ops - {"barrier"} and "size" not in self.axis_names:
            yield (), "a collective needs `size`, such as 1MiB or 1KiB..64MiB"
        given = [key for key in ("group", "split", "pairs") if getattr(self, key) is not None]
        if len(given) > 1:
            yield (given[1],), f"give `{given[0]}` or `{given[1]}`, not both"
        for key, axis in (("split", "split"), ("pairs", "pair")):
            if key in given and axis in self.axis_names:
                yield (key,), f"`{key}` makes the axis '{axis}', so yours needs another name"
        if isinstance(self.split, list):
            yield ("split",), "`split` is one expression. For several, give each a variant"
        if self.pairs and any(map(follows_world_size, self.axes.values())):
            yield ("pairs",), "each pair is a world of its own, so a range cannot use `world_size` here"
        if self.pair_rounds and not self.pairs:
            yield ("pair_rounds",), "`pair_rounds` needs `pairs`"
        if self.weights is not None and ops != {"all_to_all"}:
            yield ("weights",), "`weights` is for op: all_to_all alone"
        if self.check and self.check.enabled and self.check.model_fields_set - {"enabled"}:
            yield ("check",), "a collective has an exact check of its own; `check` can only be true or false"
