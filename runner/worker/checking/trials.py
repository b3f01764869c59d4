"""Calls whose answer can be judged afterwards."""

import time
from collections.abc import Callable, Collection

import torch

from runner.worker.checking.answers import RESULT, Trial
from runner.worker.checking.judging import Judge, Ruling, as_tensor
from runner.worker.checking.parts import parts_of
from runner.worker.workloads.base import Workload
from runner.worker.workloads.bits import Tensors, same_bits
from runner.worker.workloads.calling import Caller
from runner.worker.workloads.room import NoRoom, has_room, is_out_of_memory
from runner.worker.workloads.tensors import Inputs

_NO_ROOM = "there is no room for copies of the tensors"


class Trials:
    """Every rank makes the same calls, and comes to the same decisions."""

    def __init__(self, workload: Workload, inputs: Inputs, caller: Caller) -> None:
        self.inputs, self.context, self.caller, self.judge = inputs, inputs.context, caller, Judge(workload, inputs)
        self.announced: list[str] = []  # the code is told when these change, as torch's own ops would tell it
        self.cost_s = 0.0  # of the last ruling
        self._restore = workload.restore
        self._places = list(dict.fromkeys([self.context.device.name, "cpu"]))  # for the copies, the best first
        check = self.context.benchmark.check
        self._read = inputs.reads(check.expect) if check.expect else inputs.tensors.keys()

    def _keep(self, poisoned: bool) -> Tensors | None:
        """The tensors as they are before the call, or None for want of room."""
        inputs, place = self.inputs, self._places[0]
        # Poison is kept as one value, and so is an output that nothing reads.
        plain = {name for name in inputs.outputs if inputs.infos[name].numel() and (poisoned or name not in self._read)}
        copied = {
            name: tensor.detach() for name, tensor in inputs.tensors.items() if name not in (*plain, *inputs.adopted)
        }
        # On a GPU as much again is left for the code's own results, since the host can hold the copies instead.
        needed_bytes = sum(tensor.nbytes for tensor in copied.values()) * (1 if place == "cpu" else 2)
        if self.context.any_rank(not has_room(place, needed_bytes, self.context.team.size)):
            return None
        kept = {name: tensor.to(place, copy=True) for name, tensor in copied.items()} | inputs.adopted
        for name in plain:
            tensor = inputs.tensors[name].detach()
            kept[name] = tensor[(0,) * tensor.dim()].clone().expand(tensor.shape)
        return {name: kept[name] for name in inputs.tensors}

    def play(self, seeding: int, poisoned: bool = True, call: Callable[[], object] | None = None) -> Trial:
        """One call on the tensors as they are."""
        while self._places:
            if (before := self._keep(poisoned)) is not None:
                self._restore()
                torch.autograd.graph.increment_version([self.inputs.tensors[name] for name in self.announced])
                self.context.reseed(1 + seeding)
                try:
                    return Trial(before, self.caller(call), seeding)
                except Exception as error:
                    if self.context.team.size > 1 or not is_out_of_memory(error):
                        raise
                for name, saved in before.items():
                    self.inputs.tensors[name].data.copy_(saved)
                del before
            self._places.pop(0)
        raise NoRoom(_NO_ROOM)

    def rule(self, trial: Trial, slack: float = 1.0) -> Ruling:
        began_s, ruling, lack = time.monotonic(), Ruling(), None
        breach = self.inputs.breach()
        try:
            ruling = self.judge.rule(trial, slack)
        except Exception as error:
            in_step = self.context.team.size == 1 or self.context.benchmark.check.expect  # no rank waits for this one
            if not (in_step and (isinstance(error, NoRoom) or is_out_of_memory(error))):
                raise
            lack = str(error) if isinstance(error, NoRoom) else "it ran out of memory"
        self.cost_s = time.monotonic() - began_s
        if self.context.any_rank(breach):
            return Ruling(breach)
        if self.context.any_rank(lack):
            raise NoRoom(lack or "another rank ran out of memory")
        return ruling

    def _observe(self, trial: Trial, names: Collection[str]) -> Tensors:
        """The values that a ruling has these names for, as they are after this trial."""
        found = {**parts_of(RESULT, trial.result), **self.inputs.reachable()}
        found |= {f"{name}.grad": tensor.grad for name, tensor in self.inputs.tensors.items()}
        if RESULT in found and f"{RESULT} 0" in names:  # `expect` has a list of one
            found[f"{RESULT} 0"] = found[RESULT]
        return {name: as_tensor(found[name]) for name in names if found.get(name) is not None}

    def remember(self, trial: Trial, ruling: Ruling) -> Tensors | None:
        """A copy of a right answer, to know it again by. None for want of room."""
        answer = self._observe(trial, ruling.found)
        # Two of these are held at a time, beside all that a trial needs.
        needed_bytes = 4 * sum(tensor.nbytes for tensor in (*answer.values(), *trial.before.values()))
        if self.context.any_rank(not has_room(self.context.device.name, needed_bytes, self.context.team.size)):
            return None
        return {name: tensor.clone() for name, tensor in answer.items()}

    def gave(self, trial: Trial, answer: Tensors) -> bool:
        """Whether this rank's answer is that one, bit for bit."""
        now = self._observe(trial, answer)
        return now.keys() == answer.keys() and all(same_bits(now[name], answer[name]) for name in answer)
