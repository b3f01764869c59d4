"""Probes of whether a right answer proves anything: that all the work is compared, and that a fault would show.

They make no calls. All but `can_fail` look at the tensors as the first call left them.
"""

import contextlib

from runner.errors import BadValue
from runner.results.warnings import CaseWarning, warning
from runner.units import abridged
from runner.worker.check.calls import Calls, NotApplicable
from runner.worker.check.outputs import RESULT, arrays_in, is_opaque, parts_of, views_in
from runner.worker.inputs.tensors import WEIGHTS_PREFIX
from runner.worker.inputs.views import shares_memory
from runner.worker.state import is_array, walk


def _is_unjudged(calls: Calls, name: str) -> bool:
    return name not in (*calls.first.compared, *calls.first.derived) and not calls.trials.judge.is_ignored(name)


def _result_parts(calls: Calls) -> dict[str, object]:
    """Split what the first call returned, under the names that the check has for the parts."""
    benchmark, returned = calls.context.benchmark, calls.returned
    if not benchmark.has_result:
        return {}
    expects_list = isinstance(benchmark.check.expect.get(RESULT), list)
    return parts_of(RESULT, [returned] if expects_list and not isinstance(returned, list | tuple) else returned)


def _is_given(calls: Calls, name: str) -> bool:
    """Whether the code can reach a tensor. One that it cannot is there for another variant."""
    if any(name in derived.reads for derived in calls.inputs.scope.derived):
        return True
    reached = [leaf for _, leaf in walk(calls.workload.timed.call, callables=True) if is_array(leaf)]
    return shares_memory(arrays_in(reached), [calls.inputs.tensors[name]])


def _is_new(calls: Calls, part: object) -> bool:
    """Whether a part of the result has an array that lies in none of the case's tensors."""
    return any(not shares_memory([array], calls.inputs.reachable().values()) for array in arrays_in(part))


def outputs(calls: Calls) -> list[CaseWarning]:
    """Warn of each output, changed input and part of the result that nothing is compared with."""
    inputs, parts = calls.inputs, _result_parts(calls)
    judged = arrays_in([part for name, part in parts.items() if name in (*calls.first.compared, *calls.first.derived)])
    warnings = []
    for name, tensor in inputs.tensors.items():
        is_output = name in inputs.outputs
        # `expect` does not say where the result is to lie, but a reference that leaves an input alone does.
        is_result = shares_memory(judged, [tensor]) and (is_output or not calls.reference)
        if is_result or not _is_unjudged(calls, name):
            continue
        if name in calls.changed:
            warnings.append(warning("unchecked_output" if is_output else "changes_input", name=name))
        elif is_output and not calls.reference and _is_given(calls, name):  # a reference has left it alone too
            warnings.append(warning("unchecked_output", name=name))

    unjudged = {name: part for name, part in parts.items() if _is_unjudged(calls, name)}
    apart = [name for name, part in unjudged.items() if _is_new(calls, part)]
    if parts.keys() & calls.first.derived.keys():
        warnings += [warning("unchecked_output", name=name) for name in apart]
    if parts.keys() & {*calls.first.compared, *calls.first.derived}:
        opaque = [name for name, part in unjudged.items() if is_opaque(part)]
        warnings += [warning("opaque_result", name=name, type=type(parts[name]).__name__) for name in opaque]
    elif apart:
        warnings.append(warning("unchecked_output", name=RESULT))
    return warnings


def indirect_outputs(calls: Calls) -> list[CaseWarning]:
    """Remark on each output that is compared only through expressions over it."""
    first = calls.first
    return [
        warning("checked_through", name=name, keys=" and ".join(keys))
        for name, keys in first.derived.items()
        if name not in first.compared
    ]


def _right_views(calls: Calls) -> set[str]:
    """Name the parts of the right answer that lie in the memory of its inputs."""
    if calls.reference:
        return calls.reference.views
    tensors = {name: tensor.detach() for name, tensor in calls.inputs.tensors.items()}
    if (expected := calls.context.benchmark.check.expect.get(RESULT)) is None:
        return set()
    named = {RESULT: expected}
    if isinstance(expected, list):
        named = {f"{RESULT} {index}": expression for index, expression in enumerate(expected)}
    names: set[str] = set()
    for name, expression in named.items():
        # In the tensors' own dtypes, since widening copies. What fails there computes, and so is no view.
        with contextlib.suppress(BadValue, RuntimeError, MemoryError):
            names |= views_in(name, calls.inputs.plain_scope(tensors).evaluate(expression), tensors.values())
    return names


def views(calls: Calls) -> list[CaseWarning]:
    """Warn if a part of the result is a view of an input, where the right answer is a new tensor."""
    judged = {*calls.first.compared, *calls.first.derived}
    parts = {name: arrays_in(part) for name, part in _result_parts(calls).items() if name in judged}
    if not any(parts.values()):
        raise NotApplicable("no returned tensor is compared")
    viewed = {
        (part, name)
        for name, tensor in calls.inputs.reachable().items()
        if name not in calls.changed and _is_unjudged(calls, name)
        for part, arrays in parts.items()
        if shares_memory(arrays, [tensor])
    }
    allowed = _right_views(calls) if viewed else set()
    names = sorted({name for part, name in viewed if part not in allowed})
    return [warning("returns_view", names=", ".join(names))] if names else []


def gradients(calls: Calls) -> list[CaseWarning]:
    """Warn if a timed backward pass leaves gradients that nothing judges, or fewer than the reference's does."""
    if not calls.inputs.upstream:
        raise NotApplicable("no backward pass is timed")
    ours = [f"{name}.grad" for name, tensor in calls.inputs.tensors.items() if tensor.grad is not None]
    left_out = [name for name in ours if _is_unjudged(calls, name)]
    if left_out:
        return [warning("unchecked_gradient", names=abridged(left_out, 3), first=left_out[0])]
    lacking = calls.reference.trains_alone if calls.reference else []
    if lacking and "module" not in calls.context.benchmark.check.ignore:
        return [warning("lacks_gradient", names=abridged([name.removeprefix(WEIGHTS_PREFIX) for name in lacking], 3))]
    return []


def weights(calls: Calls) -> list[CaseWarning]:
    """Warn if the reference has weights of all 0 or 1 that the code lacks, so that it could leave their step out."""
    shared, lacking = calls.reference.weights.plain() if calls.reference else ([], [])
    if not shared and not lacking:
        raise NotApplicable("no weights are all 0 or 1")
    return [warning("lacks_weights", names=abridged(lacking, 3))] if lacking else []


def can_fail(calls: Calls) -> list[CaseWarning]:
    """Warn if no call so far could have failed, as when zeros would pass, or if one of its outputs could not."""
    if calls.trials.judge.not_random is not None:
        return [warning("other_random_numbers")]
    if calls.context.any_rank(calls.unproved):
        return [warning("loose_check", why=calls.unproved)] if calls.unproved else []
    if calls.context.any_rank(calls.can_fail):
        return []
    return [warning("cannot_fail", why=calls.first.why_cannot_fail)]
