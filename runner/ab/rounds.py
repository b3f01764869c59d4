"""Measuring the two sides of a comparison, each time in fresh processes."""

import os
import random
import secrets
import threading
from collections import Counter
from collections.abc import Sequence

from runner.config.job import Job
from runner.config.settings import Measure
from runner.launch.outcome import new_result
from runner.launch.worker_pool import WorkerPool
from runner.plan.case import Case
from runner.protocol import LoadedCode, Turns
from runner.results.records import Result
from runner.results.series import Baselines
from runner.results.writer import RunWriter
from runner.runs.scheduler import Concluded
from runner.runs.session import Session

_POLL_S = 0.05


class Sides:
    def __init__(
        self, session: Session, jobs: Sequence[Job], writers: Sequence[RunWriter], plans: Sequence[list[Case]]
    ) -> None:
        self._session = session
        self._jobs = jobs
        self._writers = writers
        self._ledgers = [session.ledger_of(writer) for writer in writers]
        self._lengths = [Counter(case.series for case in cases) for cases in plans]
        self._baselines = (Baselines(), Baselines())
        self._random = random.Random(jobs[0].config.seed)
        self.loaded: list[list[LoadedCode]] = [[], []]  # in each side's last measurement

    def _lane(self, side: int) -> WorkerPool:
        job = self._jobs[side]
        return WorkerPool(self._session.fleet, job.config, self._writers[side].path, self._ledgers[side], tree=job.tree)

    def _full_budget_s(self, side: int, case: Case) -> float | None:
        """A short round is `ab`'s own choice, and gives way to a GPU that needs longer. The user's budget does not."""
        variant = None if (label := case.values["variant"]) is None else str(label)
        is_users = self._jobs[side].origins.is_set_in(case.bench, variant, ("measure", "budget"))
        return Measure().budget_s if case.on_gpu and not is_users else None

    def _measure_in(
        self, lane: WorkerPool, side: int, case: Case, number: int, batch: int | None, turns: Turns | None
    ) -> Concluded:
        try:
            baseline_us = self._baselines[side].time_us(case.baseline_case, case.host, case.device)
            is_brief = batch is not None  # a try-out has no batch
            measured = lane.measure(case, number, batch, is_brief, baseline_us, turns, self._full_budget_s(side, case))
            lane.close()
        finally:
            lane.abandon()
        self._baselines[side].note(measured[0])
        self._ledgers[side].store()
        self.loaded[side] = lane.loaded
        return measured

    def measure(self, side: int, case: Case, number: int, batch: int | None) -> Concluded:
        if case.skip:
            return new_result(case, number, self._jobs[side].config.profile, status="skipped", reason=case.skip), None
        self._session.listener.begin(case.name)
        return self._measure_in(self._lane(side), side, case, number, batch, None)

    def one_after_the_other(self, cases: Sequence[Case], number: int, batches: Sequence[int]) -> list[Concluded]:
        found = {
            side: self.measure(side, cases[side], number, batches[side]) for side in self._random.sample(range(2), 2)
        }
        return [found[0], found[1]]

    def in_turns(self, cases: Sequence[Case], number: int, batches: Sequence[int]) -> list[Concluded] | None:
        """Both are alive at once, and sample in turn. None if either fails, which being together may have caused."""
        self._session.listener.begin(cases[1].name)
        address, core = f"kernrig-{secrets.token_hex(16)}", self._random.choice(sorted(os.sched_getaffinity(0)))
        lanes, order = [self._lane(0), self._lane(1)], self._random.sample(range(2), 2)
        found: dict[int, Concluded | BaseException] = {}

        def work(side: int) -> None:
            turns = Turns(address=address, is_first=side == order[0], core=core)
            try:
                found[side] = self._measure_in(lanes[side], side, cases[side], number, batches[side], turns)
            except BaseException as error:
                found[side] = error

        def has_failed() -> bool:
            return any(isinstance(each, BaseException) or each[0].status != "ok" for each in list(found.values()))

        threads = [threading.Thread(target=work, args=(side,), daemon=True) for side in order]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_POLL_S)
                    for lane in lanes if has_failed() else ():  # or the other would wait for its turn
                        lane.abandon()
        finally:
            for lane in lanes:
                lane.abandon()
        measured = []
        for side in range(2):
            if isinstance(each := found[side], BaseException):
                raise each
            measured.append(each)
        return None if has_failed() else measured

    def record(self, side: int, case: Case, measured: Concluded) -> Result:
        length = {"series_length": self._lengths[side][case.series]}
        result = self._writers[side].append(measured[0].model_copy(update=length), measured[1])
        self._session.listener.measured(result, is_one_of_many=True)
        return result
