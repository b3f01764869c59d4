"""Small problems in the formats of SOL-ExecBench and FlashInfer Trace, to be changed and written by a test."""

import json
import textwrap


def tensor(*shape, dtype="float32", **fields):
    return {"shape": list(shape), "dtype": dtype, **fields}


def definition(**fields):
    """A problem whose answer is x * w + shift."""
    return {
        "name": "affine",
        "axes": {"rows": {"type": "var"}, "cols": {"type": "const", "value": 50}},
        "inputs": {"x": tensor("rows", "cols"), "w": tensor("cols"), "shift": {"shape": None, "dtype": "float32"}},
        "outputs": {"y": tensor("rows", "cols")},
        "reference": "def run(x, w, shift):\n    return x * w + shift\n",
        **fields,
    }


def workload(rows=4, inputs=None, **fields):
    usual = {"x": {"type": "random"}, "w": {"type": "random"}, "shift": {"type": "scalar", "value": 2.0}}
    return {"uuid": f"id-{rows}", "axes": {"rows": rows}, "inputs": usual | (inputs or {}), **fields}


def solution(name="mine", code="def run(x, w, shift):\n    return shift + w * x\n", files=None, **spec):
    files = {path: textwrap.dedent(text) for path, text in (files or {"main.py": code}).items()}
    usual = {"entry_point": f"{next(iter(files))}::run", "destination_passing_style": False, "target_hardware": ["any"]}
    return {
        "name": name,
        "definition": "affine",
        "author": "a test",
        "spec": usual | ({} if "language" in spec else {"languages": ["pytorch"]}) | spec,
        "sources": [{"path": path, "content": text} for path, text in files.items()],
    }


def _write(path, *objects):
    path.parent.mkdir(parents=True, exist_ok=True)
    indent = 1 if path.suffix == ".json" else None
    path.write_text("".join(json.dumps(data, indent=indent) + "\n" for data in objects))


def write_problem(folder, defined=None, workloads=None, solutions=()):
    """Write a problem as SOL-ExecBench lays one out."""
    defined = defined or definition()
    _write(folder / "definition.json", defined)
    _write(folder / "workload.jsonl", *(workloads or [workload()]))
    for index, data in enumerate(solutions):
        _write(folder / f"solution_{index:02}.json", data | {"definition": defined["name"]})
    return folder


def write_data_set(folder, defined=None, workloads=None, solutions=(), under="workloads"):
    """Add a problem to a data set of FlashInfer Trace."""
    defined = defined or definition()
    name = defined["name"]
    _write(folder / f"definitions/ops/{name}.json", defined)
    traces = [{"definition": name, "workload": data, "solution": None} for data in workloads or [workload()]]
    _write(folder / f"{under}/ops/{name}.jsonl", *traces)
    for index, data in enumerate(solutions):
        _write(folder / f"solutions/{name}/{index:02}.json", data | {"definition": name})
    return folder
