"""Every metric that kernrig measures. Tables, charts, MLflow, `require` and `objective` all go by this table."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from runner.units import format_figure, format_time

FAMILIES = ("counters", "tuned")  # of metrics with names such as counters.l1_hit_rate
# No metric can have one of these names, which a table of results has for other columns.
RESULT_COLUMNS = (
    *("run", "case", "bench", "kind", "host", "device", "round", "status"),
    *("checked", "reason", "culprits", "warnings", "elapsed_s"),
)


class Metric(NamedTuple):
    """One metric's unit, which way is better, and how it is shown."""

    unit: str
    better: Literal["lower", "higher"] | None = None
    show: Callable[[float], str] = format_figure
    column: str | None = None  # its heading, if tables show it
    chart: str | None = None  # its axis's title, if it is charted
    can_be_shadowed: bool = False  # a case that uses this name itself does without the metric
    meaning: str = ""  # a sentence, which docs/results.md has too


def _scaled(number: float, base: int, units: tuple[str, ...]) -> str:
    """Format a number in the largest of the units that it reaches."""
    power = max((power for power in range(len(units)) if number >= base**power), default=0)
    return f"{format_figure(number / base**power)} {units[power]}".rstrip()


def format_percent(number: float) -> str:
    return f"{number:.1f}%"


def format_speedup(ratio: float) -> str:
    return f"{format_figure(ratio)}x"


def format_memory(size_bytes: float) -> str:
    return f"{size_bytes:g} B" if size_bytes < 1024 else _scaled(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _format_rate(per_s: float) -> str:
    return _scaled(per_s, 1000, ("", "k", "M", "G", "T"))


def _format_skew(skew_us: float) -> str:
    return format_time(skew_us) if skew_us else "0"


_TIME = Metric("µs", "lower", format_time)
_BYTES = Metric("B", "lower", format_memory)

# In the order of a table's columns.
METRICS = {
    "time_us": _TIME._replace(
        column="time",
        chart="time per call",
        meaning="The median time of one call. Each sample counts with its slowest rank.",
    ),
    "profiled_time_us": _TIME._replace(
        column="profiled time",
        chart="time under a profiler: no measurement",
        meaning="The time under a profiler, which is no measurement.",
    ),
    "kernel_time_us": _TIME._replace(
        column="kernel time", can_be_shadowed=True, meaning="Nsight Compute's time of one launch."
    ),
    "noise_pct": Metric(
        "%", "lower", format_percent, "noise", meaning="The samples' interquartile range over their median."
    ),
    "algbw_gb_s": Metric("GB/s", "higher", column="algbw GB/s", meaning="`size_bytes` over the time."),
    "busbw_gb_s": Metric(
        "GB/s",
        "higher",
        column="busbw GB/s",
        chart="bus bandwidth, GB/s",
        meaning="The bus bandwidth, as in nccl-tests.",
    ),
    "bandwidth_gb_s": Metric(
        "GB/s", "higher", column="GB/s", chart="bandwidth, GB/s", meaning="`work.bytes` over the time."
    ),
    "bandwidth_pct": Metric(
        "%", "higher", format_percent, "of peak", meaning="The bandwidth's share of the GPU's peak."
    ),
    "tflops": Metric("TFLOP/s", "higher", column="TFLOP/s", chart="TFLOP/s", meaning="`work.flops` over the time."),
    "flops_pct": Metric(
        "%",
        "higher",
        format_percent,
        "of peak FLOP/s",
        can_be_shadowed=True,
        meaning="The share of the GPU's dense peak for the dtype.",
    ),
    "roofline_pct": Metric(
        "%",
        "higher",
        format_percent,
        "of roofline",
        can_be_shadowed=True,
        meaning="The higher of `bandwidth_pct` and `flops_pct`.",
    ),
    "items_per_s": Metric("1/s", "higher", _format_rate, "items/s", "items/s", meaning="`work.items` over the time."),
    "forward_gb_s": Metric(
        "GB/s",
        "higher",
        column="forward GB/s",
        can_be_shadowed=True,
        meaning="The rate from a to b, in the pair `a+b`.",
    ),
    "backward_gb_s": Metric(
        "GB/s", "higher", column="backward GB/s", can_be_shadowed=True, meaning="The rate from b to a."
    ),
    "alone_us": _TIME._replace(
        column="alone", can_be_shadowed=True, meaning="With `beside`, the collective's time by itself."
    ),
    "compute_us": _TIME._replace(
        column="compute", can_be_shadowed=True, meaning="With `beside`, the other code's time by itself."
    ),
    "overlap_pct": Metric(
        "%",
        "higher",
        format_percent,
        "hidden",
        can_be_shadowed=True,
        meaning="With `beside`, how much of the shorter part was hidden.",
    ),
    "worst_window_us": _TIME._replace(
        column="worst window", can_be_shadowed=True, meaning="The median of a soak's slowest window."
    ),
    "trend_pct": Metric(
        "%", "lower", "{:+.1f}%".format, "trend", can_be_shadowed=True, meaning="The change in time over a soak."
    ),
    "windows": Metric(
        "", column="windows", show="{:,.0f}".format, can_be_shadowed=True, meaning="The number of a soak's windows."
    ),
    "skew_us": Metric(
        "µs", "lower", _format_skew, "skew", meaning="The median gap between the slowest and the fastest rank."
    ),
    "memory_bytes": _BYTES._replace(
        column="memory", meaning="The peak of torch's memory with the inputs, and on a GPU of CuPy's pool."
    ),
    "host_memory_bytes": _BYTES._replace(
        can_be_shadowed=True, meaning="The peak of the host's memory, from all allocators."
    ),
    "speedup": Metric(
        "", "higher", format_speedup, can_be_shadowed=True, meaning="The first variant's time over this one's."
    ),
    "first_call_us": _TIME._replace(
        can_be_shadowed=True, meaning="The first call's wall time, with loading and compiling."
    ),
    "time_min_us": _TIME._replace(meaning="The shortest sample."),
    "time_mean_us": _TIME._replace(meaning="The samples' mean."),
    "time_own_us": _TIME._replace(can_be_shadowed=True, meaning="On the CPU, the mean time without waits for a core."),
    "time_p95_us": _TIME._replace(meaning="The samples' 95th percentile."),
    "host_time_us": _TIME._replace(meaning="The host's median time in a call to the GPU."),
    "resolution_us": _TIME._replace(meaning="A tick of the clock, if the time may be off by one."),
    "samples": Metric("", meaning="The number of samples."),
    "error_max": Metric("", "lower", can_be_shadowed=True, meaning="The largest error that the check found."),
    "error_rms": Metric("", "lower", can_be_shadowed=True, meaning="The root mean square error."),
    "size_bytes": _BYTES._replace(better=None, meaning="A collective's size after rounding."),
    "registers": Metric("", "lower", "{:g}".format, "registers", meaning="A thread's registers."),
    "shared_bytes": _BYTES._replace(meaning="A block's static and dynamic shared memory."),
    "local_bytes": _BYTES._replace(meaning="A thread's local memory."),
    "spill_bytes": _BYTES._replace(
        column="spilled", can_be_shadowed=True, meaning="The spill stores in a kernel's code."
    ),
    "occupancy_pct": Metric(
        "%", None, format_percent, "occupancy", can_be_shadowed=True, meaning="The theoretical occupancy."
    ),
    "sm_clock_mhz": Metric("MHz", meaning="The median SM clock."),
    "memory_clock_mhz": Metric("MHz", meaning="The median memory clock."),
    "power_w": Metric("W", "lower", meaning="The GPU's median power."),
    "temperature_c": Metric("°C", "lower", meaning="The GPU's median temperature."),
}
RATES = tuple(name for name, metric in METRICS.items() if metric.better == "higher")


def is_metric(name: str) -> bool:
    """Whether a name is in the table, or of one of the families."""
    family, dot, _ = name.partition(".")
    return family in FAMILIES if dot else name in METRICS
