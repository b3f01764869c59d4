"""What a compiler gives, and how it fails."""

from typing import NamedTuple

from runner.protocol import Signature


class CompileError(Exception):
    """A message for the user."""


class Rejected(Exception):
    """A compiler's whole log."""


class NoCompiler(Exception):
    """Which compiler is missing, and the cure."""


class CompilerOutput(NamedTuple):
    """Of one run of a compiler."""

    binary: bytes  # a cubin, or a shared library
    ptx: str
    log: str
    symbol: str | None  # the kernel's
    read: list[str] | None  # every file that went into it; None if that is not known
    searched: list[str]  # the folders in which they were looked for


class Build(NamedTuple):
    binary: bytes
    symbol: str | None  # the kernel's name in the cubin, or an extension's module name
    signature: Signature
