"""The checked calls of a case: each is made on tensors of which there are copies, and then judged."""

import contextlib
import time
from collections.abc import Callable, Collection

import torch

from runner.worker.caller import Caller
from runner.worker.check.derived import DerivedOutput
from runner.worker.check.evidence import Evidence
from runner.worker.check.judge import CheckResult, Judge
from runner.worker.check.outputs import RESULT, Mismatch, Trial, as_dense, parts_of
from runner.worker.heap import filling_new_memory
from runner.worker.inputs.bits import POISON_BYTE, Tensors, same_bits
from runner.worker.inputs.memory import NoRoom, has_room, is_out_of_memory
from runner.worker.inputs.tensors import Inputs
from runner.worker.workload import Workload


class WrongAnswer(Exception):
    """The check has failed. It is raised on every rank, and its text is empty on those whose own answer is right."""

    def __init__(self, text: str, evidence: Evidence | None = None) -> None:
        super().__init__(text)
        self.evidence = evidence


class Trials:
    """The checked calls of a case. Every rank makes the same calls, and comes to the same decisions."""

    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self.workload = workload
        self.inputs = inputs
        self.context = inputs.context
        self.caller = caller
        self.judge = Judge(workload, inputs)
        self.announced: list[str] = []  # the code is told when these change, as torch's own ops would tell it
        self.cost_s = 0.0  # of judging the last call
        self._copy_devices = list(dict.fromkeys([self.context.device.name, "cpu"]))  # the best first
        expect = self.context.benchmark.check.expect
        self._read_by_oracle = inputs.reads(expect) if expect else inputs.tensors.keys()

    def run(self, draw: int, poisoned: bool = True, call: Callable[[], object] | None = None) -> Trial:
        """Copy the tensors as they are, and call the code on them. Where memory runs out, the copies go to the host.

        `poisoned` says that the outputs hold poison, and not an earlier answer. `call` replaces the workload's.
        """
        while self._copy_devices:
            before = self._copy_tensors(self._copy_devices[0], poisoned)
            if before is not None:
                if self.judge.reference and self.judge.reference.keeps_state:
                    self.workload.state.restore_all()  # since the reference begins anew for each answer
                self.workload.restore()
                torch.autograd.graph.increment_version([self.inputs.tensors[name] for name in self.announced])
                self.context.reseed(1 + draw)
                # New memory is often zeros, which may be the right answer. The first call's time is a figure.
                fills = poisoned and self.caller.first_us
                try:
                    with filling_new_memory(POISON_BYTE) if fills else contextlib.nullcontext():
                        result = self.caller(call)
                    return Trial(before, result, draw, () if poisoned else self._as_one_value(poisoned))
                except Exception as error:
                    if self.context.groups.size > 1 or not is_out_of_memory(error):
                        raise
                for name, saved in before.items():
                    self.inputs.tensors[name].data.copy_(saved)
                del before
            self._copy_devices.pop(0)
        raise NoRoom("there is no room for copies of the tensors")

    def check(self, trial: Trial, slack: float = 1.0) -> CheckResult:
        """Look at the redzones, and judge the answer. Raise NoRoom on every rank if one lacks the memory."""
        self.context.verify()
        began_s = time.monotonic()
        result, no_room = CheckResult(), None
        breach = self.inputs.breach()
        try:
            result = self.judge.check(trial, slack)
        except Exception as error:
            nobody_waits = self.context.groups.size == 1 or self.context.benchmark.check.expect
            if not (nobody_waits and (isinstance(error, NoRoom) or is_out_of_memory(error))):
                raise
            no_room = str(error) if isinstance(error, NoRoom) else "it ran out of memory"
        self.cost_s = time.monotonic() - began_s
        if self.context.any_rank(breach):
            return CheckResult(breach)
        if self.context.any_rank(no_room):
            raise NoRoom(no_room or "another rank ran out of memory")
        return result

    def fail_if(self, problem: CheckResult | str | None, prefix: str = "", suffix: str = "") -> None:
        """Raise WrongAnswer on every rank if any has a problem, which may be that of a judged call."""
        result = problem if isinstance(problem, CheckResult) else CheckResult(problem)
        if self.context.any_rank(result.wrong):
            raise WrongAnswer(f"{prefix}{result.wrong}{suffix}" if result.wrong else "", result.evidence)

    def copy_answer(self, trial: Trial, result: CheckResult, on_host: bool = False) -> Tensors | None:
        """Copy a right answer, to know it again by. Return None for want of room."""
        answer = self._outputs(trial, result.compared)
        # Two of these are held at a time. On the device, that is beside all that a trial needs.
        place, needed_bytes = "cpu", 2 * sum(tensor.nbytes for tensor in answer.values())
        if not on_host:
            place = self.context.device.name
            needed_bytes = 2 * needed_bytes + 4 * sum(tensor.nbytes for tensor in trial.before.values())
        if self.context.any_rank(not has_room(place, needed_bytes, self.context.groups.size)):
            return None
        return {name: tensor.to("cpu" if on_host else tensor.device, copy=True) for name, tensor in answer.items()}

    def gave(self, trial: Trial, answer: Tensors) -> bool:
        """Whether a call gave this answer, bit for bit, on this rank."""
        outputs = self._outputs(trial, answer)
        return outputs.keys() == answer.keys() and all(same_bits(outputs[name], answer[name]) for name in answer)

    def spoilt(self, trial: Trial, result: CheckResult) -> Trial:
        """Make the floating outputs of a call wrong."""
        for tensor in self._outputs(trial, result.compared).values():
            if tensor.is_floating_point():
                tensor.data.copy_(2 * tensor.detach().float().abs() + 1)
        return trial

    def _as_one_value(self, poisoned: bool) -> set[str]:
        """Name the outputs of which only one value is copied: those that hold poison, or that nothing reads."""
        outputs = (name for name in self.inputs.outputs if self.inputs.infos[name].numel())
        return {name for name in outputs if poisoned or name not in self._read_by_oracle}

    def _copy_tensors(self, device: str, poisoned: bool) -> Tensors | None:
        """Copy the tensors to a device, or return None for want of room."""
        inputs = self.inputs
        as_one_value = self._as_one_value(poisoned)
        to_copy = {
            name: tensor.detach()
            for name, tensor in inputs.tensors.items()
            if name not in as_one_value and name not in inputs.adopted
        }
        needed_bytes = sum(tensor.nbytes for tensor in to_copy.values())
        if device != "cpu":  # as much again is left for the code's own results, since the host can hold the copies
            needed_bytes *= 2
        if self.context.any_rank(not has_room(device, needed_bytes, self.context.groups.size)):
            return None
        copies = {name: tensor.to(device, copy=True) for name, tensor in to_copy.items()} | inputs.adopted
        for name in as_one_value:
            tensor = inputs.tensors[name].detach()
            copies[name] = tensor[(0,) * tensor.dim()].clone().expand(tensor.shape)
        return {name: copies[name] for name in inputs.tensors}

    def _outputs(self, trial: Trial, names: Collection[str]) -> Tensors:
        """Return the outputs with these names, as they are after this call."""
        values = {**parts_of(RESULT, trial.result), **self.inputs.reachable()}
        values |= {f"{name}.grad": tensor.grad for name, tensor in self.inputs.tensors.items()}
        for key in self.context.benchmark.check.derived_keys:
            with contextlib.suppress(Mismatch):  # so it is not the answer that was right
                values |= parts_of(key, DerivedOutput(key, self.inputs, trial).checked_value)
        if RESULT in values and f"{RESULT} 0" in names:  # `expect` has a list of one
            values[f"{RESULT} 0"] = values[RESULT]
        return {name: as_dense(values[name]) for name in names if values.get(name) is not None}
