"""The problem.py of an imported problem, which makes its inputs and its right answer.

A problem's text gets into it only as an identifier of names.py, a translated expression, or a `repr`.
"""

from collections import defaultdict

from runner.draft.problems.random_inputs import random_input
from runner.draft.problems.workloads import CUSTOM, SAVED, SCALAR, Workloads

_TEMPLATE = '''\
"""The inputs and the right answer of an imported problem."""

import harness
import reference
import torch

OUTPUTS = {outputs!r}
{saved}

def inputs({parameters}):
{body}
    return [{inputs}]


def inputs_and_outputs({parameters}):
    """The arguments of a solution that writes to its destinations."""
    return [
        *inputs({parameters}),
{destinations}
    ]


def answer_in_list(*arguments):
    return harness.in_order(reference.run(*arguments[:{count}]), OUTPUTS)


def answer_by_name(*arguments):
    return dict(zip(OUTPUTS, answer_in_list(*arguments)))


def answer(*arguments):
    return harness.handed_over(answer_in_list(*arguments), arguments[{count}:])


def close(actual, expected, atol, rtol, matched_ratio, error_cap, allow_negative_inf):
    def allowed(size):
        return {allowed}

    harness.require_close(actual, expected, allowed, matched_ratio, float(error_cap), allow_negative_inf)
'''


def _scalar(workloads: Workloads, name: str) -> str:
    """Spell a scalar input. An axis has no floats that are whole, so those are made again."""
    own = workloads.names[name]
    return f"float({own})" if any(isinstance(row[own], float) for row in workloads.rows) else own


def _made_by(kind: str, workloads: Workloads, name: str) -> str:
    """Write the expression that makes an input of one type."""
    spec = workloads.definition.inputs[name]
    if kind == SCALAR:
        return _scalar(workloads, name)
    if kind == CUSTOM:
        return f"custom[{name!a}]"
    if kind == SAVED:
        return f"harness.saved(*SAVED[workload][{name!a}], [{', '.join(workloads.sizes(spec))}], device)"
    is_sampling = workloads.definition.op_type == "sampling"
    return random_input(name, spec, workloads.sizes(spec), not workloads.is_flashinfer, is_sampling)


def _body(workloads: Workloads) -> list[str]:
    """Write the statements that give each input its value, and that hold them to the constraints."""
    definition, names, lines = workloads.definition, workloads.names, []
    if any(CUSTOM in recipe.types.values() for recipe in workloads.recipes):
        told = {name: names[name] for name in definition.axes}
        told |= {name: _scalar(workloads, name) for name in workloads.scalars}
        entries = ", ".join(f"{name!a}: {value}" for name, value in told.items())
        lines.append(f"custom = reference.{definition.custom_inputs_entrypoint}({{{entries}}}, device)")
    for name in definition.inputs:
        by_type = defaultdict(list)
        for number, recipe in enumerate(workloads.recipes):
            by_type[recipe.types[name]].append(number)
        *others, last = by_type
        choices = [f"{_made_by(kind, workloads, name)} if workload in {by_type[kind]} else " for kind in others]
        if (value := "".join(choices) + _made_by(last, workloads, name)) != names[name]:
            lines.append(f"{names[name]} = {value}")
    return lines + [f"assert {text}, {f'the axes or the inputs break {text}'!r}" for text in workloads.constraints]


def problem_code(workloads: Workloads) -> str:
    definition, names, recipes = workloads.definition, workloads.names, workloads.recipes
    parameters = [*(names[name] for name in (*definition.axes, *workloads.scalars)), "device"]
    if len(recipes) > 1 or workloads.files:
        parameters.append("workload" if len(recipes) > 1 else "workload=0")
    # SOL-ExecBench hands a solution zeros, which it may add to.
    blank = "empty" if workloads.is_flashinfer else "zeros"
    destinations = [
        f"        torch.{blank}([{', '.join(workloads.sizes(spec))}], dtype=torch.{spec.dtype}, device=device),"
        for spec in definition.outputs.values()
    ]
    table = "".join(f"    {recipe.saved!a},\n" for recipe in recipes)
    saved = f"SAVED = [  # for each workload, the file and the name of each saved tensor\n{table}]\n"
    return _TEMPLATE.format(
        outputs=list(definition.outputs),
        saved=saved if workloads.files else "",
        parameters=", ".join(parameters),
        body="\n".join(f"    {line}" for line in _body(workloads)),
        inputs=", ".join(names[name] for name in definition.inputs),
        destinations="\n".join(destinations),
        count=len(definition.inputs),
        allowed="(rtol * size).clamp(min=atol)" if workloads.is_flashinfer else "atol + rtol * size",
    )
