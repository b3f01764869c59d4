"""The ops and modules that one call has made, as a worker hands them to `kernrig capture`."""

from typing import Literal

from runner.results.records import Record

ARCHIVE = "capture.zip"  # in a worker's scratch folder. It has the index, and what that calls `saved` or `pickled`.
INDEX = "index.json"
PLAIN_REACH = 2.5  # how far nearly all normal values lie from their mean, in standard deviations


class CapturedTensor(Record):
    """A tensor that an op gets, and how to make one that can stand in for it."""

    name: str  # of its parameter, with its place in a list
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: Literal["auto", "cpu", "pinned"] = "auto"
    requires_grad: bool = False
    fill: Literal["normal", "uniform", "randint", "output", "saved"] = "normal"
    low: int | float = 0
    high: int | float = 1
    saved: str | None = None  # the archive's member with its values, or with its memory if its elements overlap
    is_written: bool = False

    @property
    def span(self) -> int:
        """How many elements of memory lie from its first value to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 1 + reach if all(self.shape) else 0

    @property
    def overlaps(self) -> bool:
        """Whether its dimensions repeat or interleave, which a tensor's `layout` cannot say."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)) if self.span else ():
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False


class Argument(Record):
    """An argument, or an item of one. It has one of `text`, `tensor` and `items`."""

    name: str
    text: str | None = None  # the expression of a value without tensors
    tensor: str | None = None  # by its name
    items: tuple["Argument", ...] | None = None
    is_tuple: bool = False
    is_keyword: bool = False
    is_default: bool = False


class CapturedModule(Record):
    """How a module is built and called."""

    init: tuple[Argument, ...] = ()
    pickled: str | None = None  # the archive's member with its constructor's arguments, if they are no plain values
    folder: str | None = None  # from which the classes in that pickle can be imported
    weights: tuple[tuple[str, tuple[int, ...]], ...] = ()
    dtype: str | None = None  # that it is converted to
    train: bool = False
    autograd: Literal["none", "forward", "backward", "full"] = "none"


class CapturedCall(Record):
    """The calls of one op or class that have the same shapes, strides, dtypes and scalars."""

    name: str
    reference: str = ""  # as `call` or `module` takes it
    binding: str | None = None  # a built-in function that makes the same call, for less
    signature: str = ""
    arguments: tuple[Argument, ...] = ()
    tensors: tuple[CapturedTensor, ...] = ()
    scratch: tuple[int, ...] = ()  # the places in its result that it does not write in full
    module: CapturedModule | None = None
    why_not: str | None = None  # it cannot be written
    calls: int = 1
    time_us: float = 0.0  # of all those calls


class Capture(Record):
    """All that one call was seen to do."""

    time_us: float
    calls: list[CapturedCall]
    outside: list[tuple[str, float]] = []  # the functions or kernels that belong to no op, the longest first
    notices: list[str] = []
