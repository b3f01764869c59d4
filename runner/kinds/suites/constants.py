"""The constants in a suite's own code. That code is not what is measured, so they are inputs of its cases."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_DATA = (int, float, str, bytes, tuple, list, dict, set, frozenset, range)


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _numbers(constants: tuple[Any, ...]) -> Iterator[float]:
    for constant in constants:
        if type(constant) is tuple:
            yield from _numbers(constant)
        elif type(constant) in (int, float):
            yield constant


def constants_of(timed: Any, file: str) -> dict[str, Any]:
    """Name the data that a timed function takes from the suite's `file`, also through other functions there.

    That is globals, class attributes, defaults, and under `literals` the numbers that stand in the code.
    """
    owner = type(timed.__self__) if inspect.ismethod(timed) else None
    constants: dict[str, Any] = {}
    literals: set[float] = set()
    functions = [getattr(timed, "__func__", timed)]
    is_suites = False
    for function in functions:  # which grows
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function.__code__.co_filename != file:
            continue
        is_suites = True
        literals.update(_numbers((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())))
        for code in _code_within(function.__code__):
            literals.update(_numbers(code.co_consts))
            for name in (name for name in code.co_names if not name.startswith("__")):
                value = function.__globals__.get(name, inspect.getattr_static(owner, name, None))
                if isinstance(value, _DATA):
                    constants[name] = value
                elif isinstance(value, FunctionType) and value not in functions:
                    functions.append(value)
    return {**constants, "literals": repr(sorted(literals))} if is_suites else {}
