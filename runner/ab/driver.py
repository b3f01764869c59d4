"""Two jobs measured in pairs until every case is decided. `ab` is one duel, and `bisect` several.

`ab`: is one side slower than the other?
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.ab.case_pair import CasePair, judge_rounds
from runner.ab.checkout import WORKING_TREE, Checkouts, follow_renames, relocated
from runner.ab.code_check import IDENTICAL, lacks_function, weigh_folders, weigh_revisions, weigh_warnings
from runner.ab.compare import device_label
from runner.ab.git import Repository
from runner.ab.loaded_sources import LoadedSources
from runner.ab.matching import lone_differences, match
from runner.ab.rounds import Sides
from runner.config.benchmark import Benchmark
from runner.config.job import Job, variants_of
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.plan.case import Case
from runner.results.folder import VERDICTS_FILE
from runner.results.records import Result
from runner.results.verdicts import Verdict, as_json
from runner.results.writer import append_log, write_atomically
from runner.runs.command import JobsCommand
from runner.runs.finished import has_failed
from runner.runs.preflight import plan_jobs
from runner.runs.scheduler import running
from runner.runs.session import Session
from runner.stats.sequential import DEFAULT_MAX_ROUNDS, MOST_ROUNDS, Sequential
from runner.stats.verdict import DEFAULT_THRESHOLD, fails
from runner.units import Scalar, counted

# Processes differ more than samples do, so the time goes into many short rounds.
_SHORT_ROUND = {"warmup": ("warmup", 0.01), "budget": ("budget_s", 0.05)}
_SHARED_BATCH = 8  # sides whose times are further apart than this keep their own batches
_ROOM = 4  # taking turns needs the memory of both sides, and of their checks
_TOLD_EVERY = 24  # rounds
_SAME_MODULES = "both sides load the same code, so only data or child processes can differ"
_ABSENT = ("No such file", "FileNotFoundError")
_NOT_CHECKED_OUT = "A checkout lacks what git ignores: make that with --build, or give its whole path"


@dataclass(frozen=True)
class Rules:
    threshold: float = DEFAULT_THRESHOLD
    max_rounds: int | None = None
    ignored: Collection[str] = ()


def with_short_rounds(job: Job) -> Job:
    """The job as `ab` measures it, which is also what it stores."""

    def shortened(name: str, label: str | None, benchmark: Benchmark) -> Benchmark:
        unset = {
            field: value
            for key, (field, value) in _SHORT_ROUND.items()
            if not job.origins.is_set_in(name, label, ("measure", key))
        }
        return benchmark.model_copy(update={"measure": benchmark.measure.model_copy(update=unset)})

    benches = {}
    for name, whole in job.config.bench.items():
        variants = {label: shortened(name, label, variant) for label, variant in whole.variants.items()}
        benches[name] = shortened(name, next(iter(variants), None), whole).model_copy(update={"variants": variants})
    measure = shortened("", None, Benchmark(measure=job.config.measure)).measure
    return replace(job, config=job.config.model_copy(update={"bench": benches, "measure": measure}))


def rounds_of(jobs: Sequence[Job], rules: Rules) -> tuple[int, int]:
    """At most and at least. It also refuses what cannot be compared."""
    if any(job.config.profile.active for job in jobs):
        raise ConfigError("times from profile mode are no measurements, so `ab` cannot compare them")
    variants = (each for job in jobs for whole in job.config.bench.values() for each in variants_of(whole).values())
    if any(each.measure.duration_s for each in variants):
        raise ConfigError("`ab` takes many short rounds, so it cannot soak. Leave out measure.duration")
    if any("suspect" in job.config.fail_on for job in jobs):
        raise ConfigError("`ab` names no suspects, so fail_on=suspect could never fail")
    least = max(job.config.rounds for job in jobs)
    most = rules.max_rounds or max(DEFAULT_MAX_ROUNDS, least)
    if most > MOST_ROUNDS:
        raise ConfigError(f"{'--max-rounds' if rules.max_rounds else 'in `ab`, rounds'} can be {MOST_ROUNDS} at most")
    return most, least


class Comparison:
    """Making one plans both sides. With `only`, the other cases are left out."""

    def __init__(self, session: Session, jobs: Sequence[Job], rules: Rules, only: Verdict | None = None) -> None:
        self._session, self._jobs, self._rules, self._only = session, jobs, rules, only
        plans = self._plans = plan_jobs(session.fleet, jobs, session.listener)
        # Two files of one benchmark each are two versions of it, whatever they are called.
        by_name = any(len(job.config.bench) > 1 for job in jobs)
        differing = lone_differences(plans[0], plans[1])
        pairs = match(plans[0], plans[1], lambda case: case, {*rules.ignored, *differing}, by_name)
        if differing:
            session.listener.notice(
                f"note: the sides differ in {', '.join(differing)}, so cases are matched without that"
            )
        if not any(old and new for old, new in pairs):
            firsts = " and ".join(cases[0].name if cases else "nothing" for cases in plans)
            raise ConfigError(f"the sides have no case in common: they begin with {firsts}. See --ignore")
        several = any(len({case.host for case in cases}) > 1 for cases in plans)
        self._contests = [CasePair((old, new), device_label(new or old, several)) for old, new in pairs]
        if only:
            self._contests = [
                each
                for each in self._contests
                if (new := each.cases[1]) and (new.name, each.device) == (only.case, only.device)
            ]

    def create_runs(self, number: int, logs: Sequence[Path | None], **swept: Scalar) -> None:
        """They are the jobs `number` and the next. `logs` are those of their builds."""
        sides = [replace(job, swept={**swept, "side": name}) for job, name in zip(self._jobs, "AB", strict=True)]
        self.writers = [self._session.create_run_of(number + index, job) for index, job in enumerate(sides)]
        for writer, log in zip(self.writers, logs, strict=True):
            if log:
                append_log(writer.path / "logs" / "build.log", log.read_text(encoding="utf-8"))

    def _can_take_turns(self, cases: Sequence[Case], firsts: Sequence[Result]) -> bool:
        """On a GPU, two contexts would cost memory and switches, and its times are steady anyway.

        A pool's threads spin on after a call, so they would take the cores of the other side during its turn.
        """
        machine = self._session.fleet.survey(cases[0].benchmark)[0]
        return all(
            [slot.machine for slot in case.slots] == [0]
            and not (case.on_gpu or case.benchmark.measure.isolate or case.benchmark.trace)
            and not {"restored", "threaded"} & first.method.keys()
            and "busy_thread" not in first.warning_codes
            and first.metrics.get("memory_bytes", 0) * 2 * _ROOM < machine.memory_bytes
            for case, first in zip(cases, firsts, strict=True)
        )

    def _try_out(self, sides: Sides, contest: CasePair) -> None:
        """A first run of each side, which finds the batch. It is kept only if it leaves nothing to compare."""
        tried = [sides.measure(side, case, 0, None) if case else None for side, case in enumerate(contest.cases)]
        firsts = [measured[0] for measured in tried if measured and measured[0].status == "ok"]
        if len(firsts) == len(tried):
            cases = [case for case in contest.cases if case]
            batches, times = [first.method["batch"] for first in firsts], [first.metrics["time_us"] for first in firsts]
            contest.batches = batches if max(times) > _SHARED_BATCH * min(times) else [max(batches)] * 2
            contest.takes_turns = self._can_take_turns(cases, firsts)
            ran = zip(cases, self._jobs, sides.loaded, strict=True)
            contest.ran = [LoadedSources.of(case, job.config.seed, loaded) for case, job, loaded in ran]
            weigh_warnings(contest, firsts)
            if contest.open:
                return
        old_case, old = contest.cases[0], tried[0]
        if self._jobs[0].tree and old_case and old and firsts and lacks_function(old_case, old[0]):
            tried[0] = old[0].model_copy(update={"status": "skipped"}), None
        self._session.listener.expect(sum(map(bool, tried)))
        kept = zip(range(2), contest.cases, tried, strict=True)
        results = [sides.record(side, case, found) if case and found else None for side, case, found in kept]
        if contest.open:
            contest.settle(*results)
        if self._jobs[0].tree and (found := contest.verdict) and any(each in str(found.reason) for each in _ABSENT):
            contest.verdict = replace(found, reason=f"{found.reason}. {_NOT_CHECKED_OUT}")

    def _play(self, sides: Sides, contest: CasePair, number: int) -> None:
        cases = [case for case in contest.cases if case]
        measured = sides.in_turns(cases, number, contest.batches) if contest.takes_turns else None
        contest.takes_turns = measured is not None
        measured = measured or sides.one_after_the_other(cases, number, contest.batches)
        results = [sides.record(side, cases[side], measured[side]) for side in range(2)]
        if any(result.status != "ok" for result in results):
            contest.settle(*results)
            return
        for kept, result in zip(contest.results, results, strict=True):
            kept.append(result)

    def _reached(self) -> list[Verdict]:
        return [contest.verdict for contest in self._contests if contest.verdict]

    def _undecided(self) -> list[CasePair]:
        return [contest for contest in self._contests if contest.open]

    def _weigh_code(self) -> None:
        contests, notice = self._undecided(), self._session.listener.notice
        if self._jobs[0].tree:
            identical, remark = weigh_revisions(contests, self._jobs, notice, bool(self._only)), _SAME_MODULES
        else:
            identical, remark = weigh_folders(contests), IDENTICAL
        if identical:
            notice(f"note: in {len(identical)} of {counted(len(contests), 'case')} {remark}")
        for contest in identical:
            contest.remarks.append(remark)

    def _decide(self) -> None:
        listener = self._session.listener
        sides = Sides(self._session, self._jobs, self.writers, self._plans)
        for contest in self._contests:
            self._try_out(sides, contest)
        self._weigh_code()
        most, least = rounds_of(self._jobs, self._rules)
        test = Sequential(len(self._undecided()), most, least)
        if least not in (1, test.first):
            listener.notice(
                f"note: rounds is {least}, but the first verdict comes after {test.first}. See --max-rounds"
            )
        listener.expect(2 * test.first * len(self._undecided()))
        for played in range(1, most + 1):
            listener.expect(2 * len(self._undecided()) if played > test.first else 0)
            for contest in self._undecided():
                self._play(sides, contest, played - 1)
                if contest.open and test.looks_at(played):
                    judge_rounds(contest, test, self._rules.threshold)
            has_failure = played >= test.first and fails(self._reached(), strict=False)
            if not (undecided := len(self._undecided())) or (self._jobs[1].config.fail_fast and has_failure):
                return
            if played % _TOLD_EVERY == 0:
                listener.notice(f"after {played} rounds, {undecided} of {len(self._contests)} undecided")

    def fight(self) -> list[Verdict]:
        session = self._session
        session.publisher.wait()
        with contextlib.ExitStack() as stack:
            for job, writer in zip(self._jobs, self.writers, strict=True):
                stack.enter_context(session.calling_back(job, writer))
                stack.enter_context(running(writer))
            self._decide()
            for writer in self.writers:
                writer.update(status="failed" if has_failed([writer.snapshot()]) else "finished")
        return self._reached()


def one_job(source: Jobs) -> Job:
    if source.multirun:
        raise ConfigError("a side of a comparison cannot be a sweep. Put the values on an axis")
    return with_short_rounds(source.expand()[0])


class PairedCommand(JobsCommand):
    """What `ab` and `bisect` share."""

    is_paired = True
    is_resumable = False

    def __init__(
        self, source: Jobs, jobs: Sequence[Job], words: Sequence[str], rules: Rules, build: str | None
    ) -> None:
        rounds_of(jobs, rules)
        super().__init__(source, jobs, words)
        self.is_sweep = True
        self._jobs, self._rules, self._build = jobs, rules, build
        self._checkouts: Checkouts | None = None

    @contextlib.contextmanager
    def _at(
        self, session: Session, job: Job, repository: Repository, revision: str
    ) -> Iterator[tuple[Job, Path | None]]:
        """The job with the code of a commit, and the log of its build."""
        notice = session.listener.notice
        self._checkouts = self._checkouts or Checkouts(repository, self._build, self.output_dir, notice)
        label = "the copy of the working tree" if revision == WORKING_TREE else revision[:12]
        with self._checkouts.of(revision) as checkout:
            if revision != WORKING_TREE:
                follow_renames(checkout.folder, repository.renamed_since(revision))
            yield relocated(job, repository.root, checkout.folder, label, notice), checkout.build_log


class AbCommand(PairedCommand):
    def __init__(
        self,
        sources: Sequence[Jobs],
        revisions: Sequence[str | None],
        words: Sequence[str],
        rules: Rules,
        build: str | None,
    ) -> None:
        super().__init__(
            sources[0] if sources[0].hooks else sources[1], list(map(one_job, sources)), words, rules, build
        )
        callbacks = [source.hydra.hydra.callbacks for source in sources]
        if all(callbacks) and callbacks[0] != callbacks[1]:
            raise ConfigError("the sides of `ab` are one run, so they cannot have different hydra.callbacks")
        if build and not any(revisions):
            raise ConfigError("--build is for revisions, and neither side is one. Name one as git:REV")
        self._repository = Repository.holding(self._jobs[0].home) if any(revisions) else None
        if repository := self._repository:
            self.sends_jobs = "revisions"
            if Repository.holding(self._jobs[1].home) != repository:
                raise ConfigError("the files of the two sides lie in different repositories")
            self._commits = [repository.commit(revision) if revision else WORKING_TREE for revision in revisions]

    def plan(self, session: Session) -> None:
        sides: list[tuple[Job, Path | None]] = [(job, None) for job in self._jobs]
        if repository := self._repository:
            wanted = zip(self._jobs, self._commits, strict=True)
            sides = [session.exits.enter_context(self._at(session, job, repository, commit)) for job, commit in wanted]
        self._duel, self._logs = Comparison(session, [job for job, _ in sides], self._rules), [log for _, log in sides]

    def create_runs(self, session: Session) -> None:
        self._duel.create_runs(0, self._logs)

    def measure(self, session: Session) -> None:
        self.verdicts = self._duel.fight()
        write_atomically(session.folder / VERDICTS_FILE, as_json(self.verdicts))
        for writer in self._duel.writers:
            session.publisher.complete(writer.snapshot())
        self.failed = fails(self.verdicts, strict=any("inconclusive" in job.config.fail_on for job in self._jobs))
