"""How many wrong implementations of tests/corpus are caught, and how many right ones refused, by three rules.

`assert_close` judges one call with its defaults. KernelBench's rule is five calls on new inputs, each with equal shapes
and `allclose` at 1e-4 in float32 and 1e-2 in 16 bits. Both compare what is returned, or what `expect` names, with the
reference in the same dtype. Each side gets its own copy of the inputs and the same random state. KernelBench's other
defences, such as its flag for a speed-up that is too good, are not part of its rule for answers and are left out.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from ruamel.yaml import YAML

from runner import api
from tests.corpus.scoring import CPU, FOLDER, GPU, TARGET, Verdict, judge, mistakes, share_caught

Entry = dict[str, Any]  # a benchmark with one variant's keys in place
Tensors = dict[str, torch.Tensor]
Verdicts = dict[str, list[Verdict]]  # by rule

MOCK = FOLDER.parents[1] / ".venv-mock-gpu"
C_TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
WEIGHTS = ("weight", "bias")  # A model keeps these from trial to trial, so `setup` may pack them.
SLACK = 64  # Some entries write past an end, and must not damage this process.


def entries(file: Path) -> Iterator[tuple[str, Entry]]:
    config = YAML(typ="safe").load(file)
    for included in config.get("defaults", []):
        if included != "_self_":
            yield from entries(FOLDER / f"{included}.yaml")
    for name, benchmark in config.get("bench", {}).items():
        for variant, keys in benchmark["variants"].items():
            yield f"{name}/{variant}", benchmark | keys


def evaluate(value: Any, tensors: Tensors) -> Any:
    """The corpus keeps to expressions that are Python's too."""
    if isinstance(value, list):
        return [evaluate(item, tensors) for item in value]
    return eval(value, {}, tensors) if isinstance(value, str) else value


def draw(entry: Entry, dtype: str, device: str, seed: int) -> Tensors:
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, spec in entry["tensors"].items():
        shape, fill = tuple(evaluate(spec["shape"], tensors)), spec.get("fill", "normal")
        if "high" in spec:
            values = torch.randint(spec["high"], shape, generator=generator)
        elif fill in ("normal", "uniform"):
            values = (torch.randn if fill == "normal" else torch.rand)(shape, generator=generator)
        else:
            values = torch.full(shape, {"zeros": 0.0, "output": math.nan}[fill])
        room = torch.zeros(values.numel() + 2 * SLACK, dtype=getattr(torch, spec.get("dtype", dtype)), device=device)
        tensors[name] = room[SLACK:-SLACK].view(shape).copy_(values).requires_grad_(spec.get("requires_grad", False))
    return tensors


def load(target: str, fresh: bool = False) -> Callable[..., Any]:
    """With `fresh`, its module forgets what earlier calls left there."""
    place, _, name = target.replace(".py:", ".").rpartition(".")
    module = importlib.import_module(place)
    return getattr(importlib.reload(module) if fresh else module, name)


def kernel(entry: Entry, dtype: str) -> Callable[..., None]:
    import cupy

    name = f"{entry['entry']}<{C_TYPES[dtype]}>"
    text = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n" + (FOLDER / entry["source"]).read_text()
    function = cupy.RawModule(code=text, name_expressions=[name]).get_function(name)
    grid, block = (tuple(numpy.atleast_1d(entry["launch"][key]).tolist()) for key in ("grid", "block"))

    def by_value(arg: Any) -> Any:
        if torch.is_tensor(arg):
            return numpy.uint64(arg.data_ptr())
        return numpy.int32(arg) if isinstance(arg, int) else numpy.float32(arg)

    return lambda *args: function(grid, block, tuple(map(by_value, args)))


def trials(entry: Entry, dtype: str, device: str, seed: int) -> Iterator[tuple[Any, Any]]:
    """The answer and the reference's, for one call after another on new inputs."""
    check, synchronize = entry["check"], getattr(torch, device).synchronize
    make = partial(draw, entry, dtype, device)
    if "setup" in entry:
        bound, setup = make(100 * seed), load(entry["setup"], fresh=True)
        function = setup(**{name: bound[name] for name in inspect.signature(setup).parameters})
    else:
        function = kernel(entry, dtype) if entry["kind"] == "cuda" else load(entry["call"], fresh=True)
    for trial in range(100 * seed, 100 * seed + 100):
        ours, theirs = make(trial), make(trial)
        if "setup" in entry:
            theirs |= {name: bound[name].clone() for name in WEIGHTS if name in bound}
            ours = {name: tensor.copy_(theirs[name]) for name, tensor in bound.items()}
        torch.manual_seed(trial)
        if "reference" in check:
            target, expected = "result", load(check["reference"])(*evaluate(entry["args"], theirs))
        else:
            ((target, expression),) = check["expect"].items()
            expected = evaluate(expression, theirs)
        torch.manual_seed(trial)
        synchronize()
        result = function() if "setup" in entry else function(*evaluate(entry["args"], ours))
        synchronize()
        yield ours.get(target, result).detach().cpu(), expected.detach().cpu()


def assert_close(pairs: Iterator[tuple[Any, Any]], dtype: str) -> bool:
    answer, expected = next(pairs)
    try:
        torch.testing.assert_close(answer, expected)
    except AssertionError:
        return False
    return True


def kernelbench(pairs: Iterator[tuple[Any, Any]], dtype: str) -> bool:
    tolerance = 1e-4 if dtype == "float32" else 1e-2
    # allclose raises an error for two dtypes, which KernelBench takes for a failure.
    return all(
        (answer.shape, answer.dtype) == (expected.shape, expected.dtype)
        and torch.allclose(expected, answer, rtol=tolerance, atol=tolerance)
        for answer, expected in (next(pairs) for _ in range(5))
    )


PEERS = {"`assert_close`, one call": assert_close, "KernelBench's, five calls": kernelbench}


def run(file: Path, seeds: range) -> Verdicts:
    verdicts: Verdicts = {rule: [] for rule in ("kernrig", *PEERS)}
    device = "cuda" if file == GPU else "cpu"
    for seed in seeds:
        print(f"{file.name}, seed {seed}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            finished = api.run(api.Request(str(file), overrides=[f"seed={seed}", f"output_dir={folder}"]))
            verdicts["kernrig"] += [judge(result.model_dump(), seed) for result in finished.results]
        for name, entry in entries(file):
            for dtype in entry["axes"]["dtype"]:
                for rule, accepts in PEERS.items():
                    verdicts[rule].append(
                        Verdict(name, dtype, seed, accepts(trials(entry, dtype, device, seed), dtype))
                    )
    cases = [sorted((each.name, each.dtype, each.seed) for each in found) for found in verdicts.values()]
    assert all(each == cases[0] for each in cases), "the rules did not judge the same cases"
    return verdicts


def run_on_mock(seeds: range) -> Verdicts:
    """The mock has a Python of its own, and has to be in place before that starts."""
    python = MOCK / "bin/python"
    asks = "import json, sys, tests.mock_gpu.build as mock; print(json.dumps(mock.environment(sys.argv[1])))"
    with tempfile.TemporaryDirectory() as folder:
        variables = json.loads(subprocess.check_output([python, "-c", asks, folder]))
        saved = Path(folder, "verdicts.json")
        command = [python, __file__, f"--seeds={len(seeds)}", "--only=gpu", f"--save={saved}"]
        subprocess.run(command, env=os.environ | variables, check=True)
        return {rule: [Verdict(**each) for each in found] for rule, found in json.loads(saved.read_text()).items()}


def share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})"


def report(verdicts: Verdicts) -> None:
    print("| Rule | Wrong ones always caught | Right ones ever refused | Wrong cases caught | Right cases refused |")
    print("|---|---|---|---|---|")
    for rule, found in verdicts.items():
        missed, refused = ([*map(len, mistakes(found, wrong).values())] for wrong in (True, False))
        wrong_cases = sum(each.is_wrong for each in found)
        cells = [
            share(missed.count(0), len(missed)),
            share(len(refused) - refused.count(0), len(refused)),
            share(wrong_cases - sum(missed), wrong_cases),
            share(sum(refused), len(found) - wrong_cases),
        ]
        print(f"| {rule} | {' | '.join(cells)} |")
    print("\nA case is one implementation in one dtype with one seed.")
    for rule, found in verdicts.items():
        for wrong, verb in ((True, "missed"), (False, "refused")):
            mistaken = {name: each for name, each in mistakes(found, wrong).items() if each}
            print(f"\n{rule}: {len(mistaken)} {verb}")
            for name, each in mistaken.items():
                dtypes = ", ".join(sorted({verdict.dtype for verdict in each}))
                example = f"; with seed {each[0].seed} in {each[0].dtype}: {each[0].message}" if each[0].message else ""
                print(f"- {name}: {len(each)} × in {dtypes}{example}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20, help="how many, from 0 on")
    parser.add_argument("--only", choices=["cpu", "gpu"], help="one half of the corpus")
    parser.add_argument("--save", type=Path, help="write the verdicts there as JSON, in place of the report")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    seeds, parts = range(options.seeds), {}
    sys.path.append(str(FOLDER))
    if options.only != "gpu":
        parts["the CPU"] = run(CPU, seeds)
    if options.only != "cpu":
        if torch.cuda.is_available():
            parts[torch.cuda.get_device_name()] = run(GPU, seeds)
        elif (MOCK / ".built").exists() and "MOCK_GPU_STATE" not in os.environ:
            parts["the mock GPU"] = run_on_mock(seeds)
        else:
            print("The GPU's entries need a GPU, or the mock that `make test-mock-gpu` builds.", file=sys.stderr)
    if not parts:
        return 2
    verdicts = {rule: [each for part in parts.values() for each in part[rule]] for rule in ("kernrig", *PEERS)}
    if options.save:
        options.save.write_text(json.dumps(verdicts, default=dataclasses.asdict))
        return 0
    print(f"Seeds 0 to {seeds[-1]}, on {' and '.join(parts)}\n")
    report(verdicts)
    ours = verdicts["kernrig"]
    return int(share_caught(ours) < TARGET or any(mistakes(ours, wrong=False).values()))


if __name__ == "__main__":
    sys.exit(main())
