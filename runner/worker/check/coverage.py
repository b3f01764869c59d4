"""Probes of whether a right answer proves anything: that all the work is compared, and that a fault would show.

They make no calls. All but `can_fail` look at the tensors as the first call left them.
"""

from runner.results.warnings import CaseWarning, warning
from runner.units import abridged
from runner.worker.check.calls import Calls, NotApplicable
from runner.worker.check.outputs import arrays_in
from runner.worker.inputs.tensors import WEIGHTS_PREFIX
from runner.worker.inputs.views import shares_memory


def _unjudged(calls: Calls) -> list[str]:
    """Name the tensors that are neither compared nor ignored."""
    judge = calls.trials.judge
    return [name for name in calls.inputs.tensors if name not in calls.first.compared and not judge.is_ignored(name)]


def outputs(calls: Calls) -> list[CaseWarning]:
    """Warn of each tensor that the call changes, and that nothing is compared with."""
    inputs, returned = calls.inputs, arrays_in(calls.returned)
    warnings = []
    for name in _unjudged(calls):
        is_output = name in inputs.outputs
        # `expect` does not say where the result is to lie, but a reference that leaves an input alone does.
        is_result = shares_memory(returned, [inputs.tensors[name]]) and (is_output or not calls.reference)
        if name in calls.changed and not is_result:
            warnings.append(warning("unchecked_output" if is_output else "changes_input", name=name))
    return warnings


def views(calls: Calls) -> list[CaseWarning]:
    """Warn if the result is a view of an input, where the right answer is a new tensor."""
    returned = arrays_in(calls.returned)
    if not returned:
        raise NotApplicable("the call returns no tensor")
    unchanged = [name for name in _unjudged(calls) if name not in calls.changed]
    viewed = [name for name in unchanged if shares_memory(returned, [calls.inputs.tensors[name]])]
    if viewed and calls.reference and not calls.reference.returns_view:
        return [warning("returns_view", names=", ".join(viewed))]
    return []


def gradients(calls: Calls) -> list[CaseWarning]:
    """Warn if a timed backward pass leaves gradients that nothing judges, or fewer than the reference's does."""
    if not calls.inputs.upstream:
        raise NotApplicable("no backward pass is timed")
    ours = [f"{name}.grad" for name, tensor in calls.inputs.tensors.items() if tensor.grad is not None]
    left_out = [name for name in ours if name not in calls.first.compared and not calls.trials.judge.is_ignored(name)]
    if left_out:
        return [warning("unchecked_gradient", names=abridged(left_out, 3), first=left_out[0])]
    lacking = calls.reference.trains_alone if calls.reference else []
    if lacking and "module" not in calls.context.benchmark.check.ignore:
        return [warning("lacks_gradient", names=abridged([name.removeprefix(WEIGHTS_PREFIX) for name in lacking], 3))]
    return []


def weights(calls: Calls) -> list[CaseWarning]:
    """Warn if the reference has weights of all 0 or 1 that the code lacks, so that it could leave their step out."""
    shared, lacking = calls.reference.plain_weights() if calls.reference else ([], [])
    if not shared and not lacking:
        raise NotApplicable("no weights are all 0 or 1")
    return [warning("lacks_weights", names=abridged(lacking, 3))] if lacking else []


def can_fail(calls: Calls) -> list[CaseWarning]:
    """Warn if no call so far could have failed, as when zeros would pass."""
    if calls.context.any_rank(calls.can_fail):
        return []
    return [warning("cannot_fail", why=calls.first.why_cannot_fail)]
