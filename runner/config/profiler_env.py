"""Telling from the environment that an Nsight tool started this process."""

from collections.abc import Mapping

_MARKS = {
    "nsys": ("NSYS_PROFILING_SESSION_ID",),
    "ncu": ("NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NV_NSIGHT_INJECTION_TRANSPORT_TYPE", "NV_NSIGHT_INJECTION_PORT_BASE"),
}

# Its reports hold the environment of every process that it can read, in a form that cannot be redacted.
RECORDS_ENVIRONMENTS = ("nsys",)


def detect_profiler(environ: Mapping[str, str]) -> str | None:
    """nsys, ncu or None."""
    return next((tool for tool, names in _MARKS.items() if any(environ.get(name) for name in names)), None)
