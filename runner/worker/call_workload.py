"""The workload of a call whose arguments the user's own code has made, as a test or a benchmark class does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from runner.errors import BadValue
from runner.worker.case_state import CaseState
from runner.worker.context import Context
from runner.worker.description import Call
from runner.worker.device import Timed
from runner.worker.inputs.tensors import Inputs
from runner.worker.snapshot import Part
from runner.worker.timing.cpu import limit_blas_threads
from runner.worker.workload import Workload, in_sequence


class _RemadeState(CaseState):
    """State that the code's own set-up makes anew for each call. A teardown must find it as the call left it."""

    def is_reset(self, part: Part) -> bool:
        return True

    def spent_iterators(self) -> list[str]:
        return []


def _bound(call: Call) -> Callable[[], object]:
    return partial(call.code, *call.args, **call.kwargs)


def _set_up_before_each(first: Call, set_up_again: Callable[[], Call]) -> Timed:
    """Time a call that needs a set-up of its own. Set-ups and calls alternate strictly, whoever asks for them."""
    call, is_used = _bound(first), False

    def reset() -> None:
        nonlocal call, is_used
        if is_used:
            call, is_used = _bound(set_up_again()), False

    def call_once() -> object:
        nonlocal is_used
        if is_used:  # never in a sample, since every timer resets
            reset()
        is_used = True
        return call()

    return Timed(call_once, reset, uncapturable="each call has a set-up of its own")


class CallWorkload(Workload):
    """A call that is ready to be made. kernrig watches what it reaches, as it does for the `python` kind.

    `set_up_again` prepares each later call, outside the timing, and gives it. The spec must be a `TensorBenchmark`.
    """

    uses_torch = True

    def __init__(self, context: Context[Any], call: Call, set_up_again: Callable[[], Call] | None = None) -> None:
        benchmark = context.benchmark
        if benchmark.threads:
            limit_blas_threads(benchmark.threads)
        if set_up_again and (batch := benchmark.measure.batch or 1) > 1:
            raise BadValue(f"it has a set-up before each call, so measure.batch must be 1, not {batch}")

        self._last: list[object] = []  # in profile mode, the result of the last call
        state = CaseState()
        if benchmark.reset or not context.profiling:
            arguments = {**{f"arg{index}": value for index, value in enumerate(call.args)}, **call.kwargs}
            state = (_RemadeState if set_up_again else CaseState)({"": call.code}, arguments)
            state.name_for_reset(benchmark.reset, [])
        timed = _set_up_before_each(call, set_up_again) if set_up_again else Timed(_bound(call))
        if reset := state.resetter():
            timed = replace(timed, reset=in_sequence(timed.reset, reset))
        self._call = timed.call  # without the waits that the timing adds, which unwrap a future
        if context.profiling:
            timed = replace(timed, call=partial(self._keep_result, timed.call))
        super().__init__(timed, Inputs(context))
        self.state, self.described_call = state, call

    def _keep_result(self, call: Callable[[], object]) -> object:
        self._last = [call()]
        return self._last[0]

    def result(self) -> object:
        """Give the result of one more call, made as the timed ones were. Profile mode allows none, and has the last."""
        if self._last:
            return self._last[0]
        if self.timed.reset:
            self.timed.reset()
        return self._call()
