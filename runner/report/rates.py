"""The units of a page: one for each rate, in all its tables, charts and maps."""

from collections.abc import Mapping, Sequence

from runner.metrics import METRICS, Metric
from runner.results.records import Result
from runner.units import format_figure

Units = Mapping[str, Metric]  # METRICS, as one page shows them

_ITEM_UNITS = ("items/s", "k items/s", "M items/s", "G items/s", "T items/s")


def _shown_in(name: str, unit: str, factor: float) -> Metric:
    return METRICS[name]._replace(unit=unit, column=unit, chart=unit, show=lambda rate: format_figure(rate * factor))


def units_for(results: Sequence[Result]) -> Units:
    """Choose the units for a page of these results. A bandwidth is always in GB/s, as it is in fits and suspects."""
    units = dict(METRICS)
    names_peak = any("above_peak_flops" in result.warning_codes for result in results)  # in TFLOP/s
    if not names_peak and all(result.metrics.get("tflops", 0) < 1 for result in results):
        units["tflops"] = _shown_in("tflops", "GFLOP/s", 1e3)
    least = min(filter(None, (result.metrics.get("items_per_s") for result in results)), default=0)
    power = sum(least >= 1000**power for power in range(1, len(_ITEM_UNITS)))
    units["items_per_s"] = _shown_in("items_per_s", _ITEM_UNITS[power], 1000.0**-power)
    return units
