"""Measuring cases one after another, in a group of workers that lasts as long as it safely can.

What those workers load is tracked, since a result of other code than the run began with is no result.
"""

import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.benchmark import Benchmark
from runner.config.schema import Config
from runner.errors import NeedsFreshWorker
from runner.launch.blame import Fault
from runner.launch.fleet import Fleet
from runner.launch.group import Group
from runner.launch.orders import Orders
from runner.launch.outcome import CaseFiles, Outcome, build_result
from runner.launch.preloads import function_choices
from runner.launch.profilers import REPORTING_TOOLS, report_fault, start_fault
from runner.launch.sanitizer import sanitizer_fault
from runner.launch.soak import Soak
from runner.launch.stamps import stamp_of
from runner.launch.stand_ins import Answers
from runner.plan.case import Case
from runner.plan.kind import runs_user_code
from runner.plan.placement import host_numbers
from runner.plan.sources import UNREADABLE, files_of, hash_file, is_cached_by_content
from runner.protocol import Connect, Done, LoadedCode, Measured, Missing, Pass, Place, Turns
from runner.results.folder import Samples
from runner.results.measurement import ProfilePart
from runner.results.records import Result
from runner.results.warnings import CaseWarning, warning
from runner.results.writer import RunWriter, file_stem, keep_provisional
from runner.trees import Tree

EXPLAINING = ("assembly", "breakdown")


class SourceTracker:
    """Records the files and packages that a run's workers load, and notices a file that is edited meanwhile."""

    def __init__(self, writer: RunWriter, first_seen: dict[str, str]) -> None:
        """Start from the run's record. `first_seen` has files' hashes, and is shared by all the jobs of a command."""
        self._writer = writer
        self._first_seen = first_seen
        self._loaded = dict(writer.info.loaded)
        self._packages = dict(writer.info.environment.get("packages", {}))
        self._compiled: dict[int, tuple[Benchmark, list[str]]] = {}
        self._stamps: dict[str, object] = {}  # of files whose contents were right when they last had this
        self._makers: dict[str, object] = {}  # of the files that workers have written and then loaded
        self._began_ns = time.time_ns()
        self._lock = threading.Lock()
        for path, digest in {**writer.info.sources, **self._loaded}.items():
            if digest != UNREADABLE:  # it may exist on the workers' hosts alone
                first_seen.setdefault(path, digest)

    def _is_edited(self, path: str) -> bool:
        """Whether a file differs from when it was first seen. It is hashed again only if its status has changed."""
        if not (stamp := stamp_of(path)):
            return path in self._first_seen
        if self._stamps.get(path) != stamp:
            digest = hash_file(path)
            if self._first_seen.setdefault(path, digest) != digest:
                return True
        self._stamps[path] = stamp
        return False

    def record(self, benchmark: Benchmark, reports: Sequence[LoadedCode]) -> list[str]:
        """Note what a case's workers have loaded, and return the files that were not as the run began with them."""
        with self._lock:
            if id(benchmark) not in self._compiled:  # these are read anew for each case
                compiled = [str(path) for path in files_of(benchmark) if path.suffix != ".py"]
                self._compiled[id(benchmark)] = benchmark, compiled  # kept alive, so that no other gets its id
            changed = list(filter(self._is_edited, self._compiled[id(benchmark)][1]))
            for report in reports:
                self._packages |= report.packages
                for path, digest in report.files.items():
                    if path in report.new and path not in self._first_seen:
                        continue
                    if self._first_seen.setdefault(path, digest) == digest:
                        self._loaded[path] = digest
                    else:
                        changed.append(path)
            return sorted(set(changed))

    def planted(self, owner: object, reports: Sequence[LoadedCode]) -> list[str]:
        """List the loaded files that were made during the run, but not by this candidate or by code that is none.

        `owner` tells the candidates apart, and is None for other code.
        """
        planted = []
        with self._lock:
            for report in reports:
                for path in report.files.keys() - self._writer.info.sources.keys():
                    if path in report.new or owner is None:
                        self._makers[path] = owner
                    elif self._makers.get(path, path) not in (None, owner) and not is_cached_by_content(path):
                        stamp = stamp_of(path)
                        planted += [path] if stamp and self._began_ns < stamp.changed_ns <= time.time_ns() else []
        return sorted(planted)

    def store(self) -> None:
        """Write what has been loaded so far to the run's record."""
        with self._lock:
            loaded = dict(sorted(self._loaded.items()))
            packages = dict(sorted(self._packages.items()))
        info = self._writer.info
        if (
            packages != info.environment.get("packages", {})
            or loaded.items() - info.loaded.items() - info.sources.items()
        ):
            self._writer.update(loaded=loaded, environment={**info.environment, "packages": packages})
        elif loaded != info.loaded:  # the record has those hashes already, so this can wait for its next change
            self._writer.info = info.model_copy(update={"loaded": loaded})


class MeasuredCase(NamedTuple):
    """A case's result, with what is known of it beyond the stored record."""

    result: Result
    samples: Samples | None = None
    loaded: Sequence[LoadedCode] = ()  # by each rank
    missing: Missing = Missing()
    profile: Sequence[ProfilePart] = ()  # what its breakdown is made of


def configured_passes(benchmark: Benchmark) -> list[str]:
    """The passes that a benchmark asks for after its timing, but for the counters."""
    return [*(["trace"] if benchmark.trace else []), *(EXPLAINING if benchmark.measure.explain else [])]


def sharing_key(case: Case, round_number: int) -> object:
    """What cases must have in common to be measured by the same workers."""
    benchmark = case.benchmark
    # A user's code may change the process for good, so it shares one only with its own variant's cases.
    owner = (case.bench, case.values["variant"]) if runs_user_code(benchmark) else None
    settings = (benchmark.threads, benchmark.timeout.op_s, benchmark.runtime)
    return case.slots, case.backend, case.env, settings, owner, round_number


class WorkerPool:
    """Workers that measure cases one after another, and are kept for the next case as long as that is safe.

    As a context manager it closes them at the end, or kills them after an exception.
    """

    def __init__(
        self,
        fleet: Fleet,
        config: Config,
        folder: Path,
        source_tracker: SourceTracker,
        sharing: int = 1,
        tree: Tree | None = None,
        preloads: bool = False,
    ) -> None:
        """`preloads` lets a server import the installed packages of the user's code, where that is safe."""
        self._preloads = preloads and tree is None and not config.profile.active
        self._fleet = fleet
        self._config = config
        self._folder = folder
        self._tree = tree
        self._source_tracker = source_tracker
        self._sharing = sharing  # how many pools run on this host at the same time
        self._group: Group | None = None
        self._key: object = None
        self._began = 0.0  # the present case, without the wait for the last one's workers to end
        self._orders: Orders | None = None

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.close()
        finally:
            self.abandon()

    def has_workers_for(self, case: Case, round_number: int) -> bool:
        """Whether the workers that are alive would measure this case. If not, new ones will be started."""
        return self._has_workers(sharing_key(case, round_number))

    def _has_workers(self, key: object) -> bool:
        return self._group is not None and key == self._key and self._group.healthy

    def _orders_of(self, case: Case) -> Orders:
        if self._orders is None or self._orders.benchmark is not case.benchmark:
            self._orders = Orders(self._config, case.benchmark, self._tree)
        return self._orders

    def _cores(self, case: Case) -> list[int | None]:
        """Each rank's share of its host's cores, or None where OMP_NUM_THREADS decides."""
        if {**os.environ, **case.env}.get("OMP_NUM_THREADS"):
            return [None] * len(case.slots)
        ranks = Counter(slot.host for slot in case.slots)
        machines = self._fleet.survey(case.benchmark)
        return [max(1, machines[slot.machine].cores // ranks[slot.host] // self._sharing) for slot in case.slots]

    def _start(self, case: Case, files: CaseFiles) -> Fault | None:
        """Start a group for the case and connect its ranks. Returns the fault, if that fails."""
        timeout = case.benchmark.timeout
        orders = self._orders_of(case)
        spans_hosts = len({slot.host for slot in case.slots}) > 1
        startup = orders.startup(self._fleet.name_of(case, orders), case.values, case.env, spans_hosts)
        benchmark = case.benchmark
        if self._preloads and not (case.backend or benchmark.measure.isolate) and case.slots[0].machine == 0:
            for functions in function_choices(benchmark):
                startup = startup.model_copy(update={"functions": functions})
                if self._fleet.local.preload(startup, timeout.case_s):
                    break
            self._began = time.monotonic()
        hosts = [self._fleet.hosts[slot.machine] for slot in case.slots]
        group = self._group = Group(hosts, startup, files, timeout.op_s, quit_s=timeout.case_s)
        shared: dict[str, Any] = {
            "world_size": len(case.slots),
            "group": secrets.token_hex(8),
            "spans_processes": len({slot.machine for slot in case.slots}) > 1,
        }
        places = [
            Place(rank=rank, device=slot.own_device or slot.device, shown_device=slot.device, cores=cores, **shared)
            for rank, (slot, cores) in enumerate(zip(case.slots, self._cores(case), strict=True))
        ]
        joins = [orders.join(place, case.backend, self._fleet.store) for place in places]
        fault = group.ask(joins, timeout.init_s, "timeout.init")
        if fault is None and case.backend:
            fault = group.ask([Connect()] * len(joins), timeout.init_s, "timeout.init")
        if fault is None:
            return None
        fault = start_fault(self._config.profile.mode, group.states, fault)
        return replace(fault, reason=f"at start-up: {fault.reason}")

    def _run_pass(self, case: Case, key: object, files: CaseFiles, turns: Turns | None = None, **how: Any) -> Outcome:
        """Send the case to the workers once, starting new ones if need be. `how` has fields of Pass."""
        if not self._has_workers(key):
            self.close()
            self._began = time.monotonic()
            self._key = key
            if fault := self._start(case, files):
                self._group = None
                return Outcome(fault=fault)
        group, orders = self._group, self._orders_of(case)
        assert group is not None
        group.sink = files
        work = Pass(case=case.name, hosts=host_numbers(case.slots), discovered=case.discovered, **how)
        order = orders.task(self._fleet.name_of(case, orders), case.values, work).model_copy(update={"turns": turns})
        fault = group.ask([order] * len(case.slots), case.benchmark.timeout.case_s, "timeout.case")
        replies = [reply for replies in group.replies for reply in replies]
        measured = [reply for reply in replies if isinstance(reply, Measured)]
        done = [reply for reply in replies if isinstance(reply, Done) and not fault]
        if fault:
            self._group = None
            if (failure := group.states[0].failure) and failure.error_type == NeedsFreshWorker.__name__:
                return self._run_pass(case, key, files, turns, **how)
        return Outcome(
            [reply.measurement for reply in measured] if len(measured) == len(case.slots) else [],
            [reply.observation for reply in done],
            fault,
            loaded=[reply.loaded for reply in measured],
            left_state=any(reply.left_state for reply in done),
        )

    def _stand_in(self, files: CaseFiles, case: Case, folder: str) -> Fault | None:
        """Have a worker of its own store the answers of a reference, whose log is that of the first candidate."""
        outcome = self._run_pass(case, object(), files, answers=folder, stands_in=True)
        self.close()
        self._source_tracker.record(case.benchmark, outcome.loaded)
        self._source_tracker.planted(None, outcome.loaded)
        return outcome.fault

    def _soak(self, case: Case, key: object, files: CaseFiles, round_number: int) -> Outcome:
        """Run a soak. Each window is a pass of its own, with its checks and its deadline, in the same processes."""
        soak = Soak(case.benchmark)
        while not soak.is_over:
            window = len(soak.windows)
            soak.add(self._run_pass(case, key, files, window=window, brief=window > 0, **soak.sampling))
            if soak.windows:
                files.keep_windows(soak.windows)
                so_far, _ = build_result(
                    case, round_number, self._config.profile, soak.cut_short(), files, soak.elapsed_s
                )
                keep_provisional(self._folder, so_far)
        return soak.outcome()

    def _finish_counters(self, case: Case, key: object, files: CaseFiles, outcome: Outcome, were_in_pass: bool) -> None:
        """Add the counters to an outcome, if the timed pass had none. A failure to count costs only the counters."""
        fault = None
        if were_in_pass:
            if outcome.measurements:  # the timing had been handed over
                fault, outcome.fault = outcome.fault, None
        elif not outcome.fault and not outcome.wrong:
            self.close()  # one process has room for one user of CUPTI
            counted = self._run_pass(case, key, files, passes=("counters",))
            outcome.observations += counted.observations
            fault = counted.fault
        if fault:
            outcome.warnings.append(warning("counters_lost", why=fault.reason))

    def _collect_reports(self, case: Case, group: Group, outcome: Outcome, files: CaseFiles) -> Outcome:
        """End the workers, since a profiler writes its report as they exit. The case fails without its report."""
        lingering = group.close()
        self._group = None
        profiled = [rank for rank, measurement in enumerate(outcome.measurements) if measurement.profiled_time_us]
        without_report = [rank for rank in profiled if not files.has_report(rank)]
        fault = report_fault(
            self._config.profile.mode, group.states, lingering, without_report, case.benchmark.timeout.case_s
        )
        return Outcome(fault=fault) if fault and not outcome.fault else outcome

    def _judge_sanitized(self, case: Case, tool: str, outcome: Outcome, files: CaseFiles) -> Outcome:
        """End the workers, and hold the case to what compute-sanitizer has reported of each."""
        of_the_tool = None
        if group := self._group:
            lingering, self._group = group.close(), None
            of_the_tool = report_fault("sanitizer", group.states, lingering, [], case.benchmark.timeout.case_s)
        left = [files.left_by(rank) for rank in range(len(case.slots))]
        fault = sanitizer_fault(tool, self._folder, left, outcome.fault or of_the_tool)
        return Outcome(fault=fault) if fault else outcome

    def measure(
        self,
        case: Case,
        round_number: int,
        baseline: Result | None = None,
        known_warnings: Sequence[CaseWarning] = (),
        batch: int | None = None,
        later_passes: Sequence[str] | None = None,
        **how: Any,
    ) -> MeasuredCase:
        """Measure one case in one round.

        `batch` comes from an earlier measurement of the case, so the slower parts of the check are not made again.
        `known_warnings` are what those parts found. `later_passes` replace those that the benchmark asks for.
        `how` has `turns` and further fields of Pass.
        """
        benchmark, profile = case.benchmark, self._config.profile
        files = CaseFiles(self._folder, file_stem(case.name, case.host, case.device, round_number))
        key = sharing_key(case, round_number)
        has_gpu = any(self._fleet.survey(benchmark)[slot.machine].gpus for slot in case.slots)
        has_counters = bool(benchmark.counters) and case.on_gpu and len(case.slots) == 1
        passes = ["time", *(configured_passes(benchmark) if later_passes is None else later_passes)]
        if profile.active and "breakdown" in passes:
            passes.remove("breakdown")
        uses_profiler = "trace" in passes or "breakdown" in passes
        traces_with_cupti = uses_profiler and has_gpu  # where there is a GPU, torch.profiler takes CUPTI in any case
        times_with_cupti = benchmark.measure.timer == "cupti" and case.on_gpu
        if has_counters and not (uses_profiler or times_with_cupti):
            passes.append("counters")

        answers = Answers()
        if not (case.fault or profile.active or self._tree or benchmark.measure.duration_s):
            # The other side of a turn would not wait for the stand-in.
            work_out = None if how.get("turns") else partial(self._stand_in, files)
            answers = self._fleet.stand_ins.answers(case, self._folder, self._fleet.local.scratch, work_out)
        self._began = time.monotonic()
        if case.fault or answers.fault:
            outcome = Outcome(
                fault=Fault("error", case.fault.reason, [], case.fault.cause) if case.fault else answers.fault
            )
        elif benchmark.measure.duration_s and not profile.active:
            outcome = self._soak(case, key, files, round_number)
        else:
            how["answers"] = answers.folder
            outcome = self._run_pass(
                case, key, files, passes=tuple(passes), batch=batch, brief=batch is not None, round=round_number, **how
            )
        began = self._began
        outcome.warnings += known_warnings
        outcome.is_brief = batch is not None
        outcome.cupti = has_counters or traces_with_cupti
        if outcome.fault and outcome.measurements and "breakdown" in passes and "trace" not in passes:
            outcome.warnings.append(warning("no_breakdown", why=f"profiling failed: {outcome.fault.reason}"))
            outcome.fault = None  # the timing had been handed over
        if has_counters:
            self._finish_counters(case, key, files, outcome, were_in_pass="counters" in passes)
        elif benchmark.counters:
            cause = "ranks cannot replay their kernels in step" if case.on_gpu else "they need a GPU"
            outcome.warnings.append(warning("counters_left_out", why=cause))

        loaded = outcome.loaded
        if flags := profile.sanitizer:
            outcome = self._judge_sanitized(case, flags.tool, outcome, files)
        if changed := self._source_tracker.record(benchmark, loaded):
            reason = f"{', '.join(changed)} changed during the run, so the result would be of other code. Run it again"
            outcome = Outcome(fault=Fault("error", reason, []))
        if planted := self._source_tracker.planted(case.values["variant"] if benchmark.candidate else None, loaded):
            reason = f"it loads {', '.join(planted)}, which other code has written during the run. Run it alone"
            outcome, changed = Outcome(fault=Fault("error", reason, [], "ForeignFile")), planted
        if profile.mode in REPORTING_TOOLS and self._group:
            outcome = self._collect_reports(case, self._group, outcome, files)
        if changed or outcome.left_state or benchmark.measure.isolate or self._orders_of(case).is_only_case:
            self.close()
        if outcome.wrong or has_counters or traces_with_cupti or times_with_cupti:
            self.close()  # CUPTI stays attached and slows what follows
        elapsed_s = time.monotonic() - began
        result, samples = build_result(case, round_number, profile, outcome, files, elapsed_s, baseline)
        return MeasuredCase(
            result, samples, loaded, outcome.fault.missing if outcome.fault else Missing(), outcome.profile
        )

    def close(self) -> None:
        """End the workers, and wait for them to be gone."""
        if self._group:
            self._group.close()
        self._group = None

    def abandon(self) -> None:
        """Kill the workers without waiting. Another thread may call this."""
        if group := self._group:
            group.abandon()
