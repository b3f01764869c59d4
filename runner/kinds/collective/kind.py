"""Planning a `collective` benchmark, and its rates."""

from collections.abc import Mapping
from typing import Any

from runner.collectives import OPS, bandwidths
from runner.kinds.collective.companion import companion_names
from runner.kinds.collective.operation import buffer_bytes, describe_collectives, why_not
from runner.kinds.collective.spec import CollectiveBenchmark
from runner.plan.kind import Examination, Kind, Needs, Site, kind_of
from runner.protocol import Source
from runner.results.records import Metrics
from runner.results.summary import Waiting


class CollectiveKind(Kind[CollectiveBenchmark]):
    spec = CollectiveBenchmark
    builder = "runner.kinds.collective.worker:build"
    runs_user_code = False

    def needs(self, benchmark: CollectiveBenchmark, environ: Mapping[str, object]) -> Needs:
        return kind_of(other).needs(other, environ) if (other := benchmark.companion) else Needs()

    def examine(self, benchmark: CollectiveBenchmark, names: dict[str, Any], site: Site) -> Examination:
        groups, is_split = describe_collectives(benchmark, names, site.hosts), benchmark.split is not None
        skips = [why_not(group, str(site.backend), site.on_gpu, site.capability) for group in groups]
        if is_split and len(groups) == names["world_size"]:
            skips.insert(0, "`split` leaves each group one rank")
        beside = Examination()
        if other := benchmark.companion:
            beside = kind_of(other).examine(other, companion_names(other, names), site._replace(backend=None))
        return Examination(
            max(map(buffer_bytes, groups)) + beside.needed_bytes,
            next(filter(None, [*skips, beside.skip]), None),
            axes={"split": len(groups)} if is_split else None,
        )

    def is_compiled(self, benchmark: CollectiveBenchmark) -> bool:
        return (other := benchmark.companion) is not None and kind_of(other).is_compiled(other)

    def compiled_names(self, benchmark: CollectiveBenchmark) -> set[str]:
        return set(other.axis_names) if (other := benchmark.companion) else set()

    def source(self, benchmark: CollectiveBenchmark, names: Mapping[str, Any], capability: int) -> Source:
        other = benchmark.companion
        assert other is not None
        return kind_of(other).source(other, companion_names(other, names), capability)

    def backend(self, names: Mapping[str, Any]) -> str:
        return str(names["backend"])

    def waiting(self, names: Mapping[str, Any]) -> Waiting:
        return Waiting.SOME if OPS[names["op"]].rooted else Waiting.ALL

    def rates(self, names: Mapping[str, Any], work: Metrics, time_us: float) -> Metrics:
        rates: Metrics = {}
        if size_bytes := int(work.get("size_bytes", 0)):
            algbw, busbw = bandwidths(names["op"], size_bytes, int(work["ranks"]), time_us)
            rates = {"size_bytes": size_bytes, "algbw_gb_s": algbw, **({"busbw_gb_s": busbw} if busbw else {})}
            rates |= {f"{way}_gb_s": size_bytes / work[way] / 1e3 for way in ("forward", "backward") if way in work}
        if "alone" in work:
            alone_us, compute_us = work["alone"], work["compute"]
            hidden = (alone_us + compute_us - time_us) / max(min(alone_us, compute_us), 1e-9)
            rates |= {"alone_us": alone_us, "compute_us": compute_us, "overlap_pct": 100 * min(1.0, max(0.0, hidden))}
        return rates
