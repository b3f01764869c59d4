"""`kernrig doctor`: what this machine can do, what is missing, and whether its GPU measures true."""

import json
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from runner import api
from runner.cli.arguments import Parser, store_arguments
from runner.cli.selfcheck import RUNS, Diagnosis
from runner.commands.hosts import probe_machine
from runner.errors import KernrigError
from runner.protocol import Machine

_NEEDED_FOR = {
    "cupy": "CUDA kernels, the launch gate and arrays: cupy",
    "nvrtc": "compiling and checking CUDA kernels",
    "nvcc": "CUDA files with host code or host headers",
    "triton": "Triton kernels",
    "nccl": "collectives on GPUs",
}
_TOOLS = {"nsys": "Nsight Systems", "ncu": "Nsight Compute"}


def describe(machine: Machine) -> Iterator[Diagnosis]:
    memory = f"{machine.memory_bytes / 2**30:.0f} GiB"
    yield Diagnosis("ok", "host", f"{machine.host}: {machine.cpu}, {machine.cores} usable cores, {memory}")
    yield Diagnosis("ok", "versions", ", ".join(f"{name} {version}" for name, version in machine.versions.items()))
    for gpu in machine.gpus:
        peak = f", peak {gpu.peak_bytes_per_s / 1e9:.0f} GB/s" if gpu.peak_bytes_per_s else ""
        facts = f"sm_{gpu.capability}, {gpu.sm_count} SMs, {gpu.memory_bytes / 2**30:.0f} GiB{peak}"
        yield Diagnosis("ok", f"cuda:{gpu.index}", f"{gpu.name}: {facts}")
    if machine.gpu_problem:
        yield Diagnosis("FAILED", "GPU", machine.gpu_problem)
    elif not machine.gpus:
        yield Diagnosis(
            "note", "GPU", "none. Python functions and gloo collectives run on the CPU; kernels are skipped"
        )
    for name, purpose in _NEEDED_FOR.items():
        if name in machine.missing:
            yield Diagnosis("note", name, f"needed for {purpose}. {machine.missing[name]}")
        else:
            yield Diagnosis("ok", name, f"installed, for {purpose}")
    for tool, product in _TOOLS.items():
        if path := shutil.which(tool):
            yield Diagnosis("ok", tool, path)
        else:
            yield Diagnosis("note", tool, f"needed for profile={tool}. Install {product}, and put {tool} on PATH")


def self_check(folder: str, device: str) -> Iterator[Diagnosis]:
    shared = [f"device={device}", f"output_dir={json.dumps(folder, ensure_ascii=False)}", "mlflow.enabled=false"]
    for asked, judge in RUNS:
        try:
            request = replace(asked, overrides=[*asked.overrides, *shared, "measure.budget=200ms", "timeout.case=60s"])
            results = api.run(request).results  # unheard, since one case fails on purpose and that would alarm
        except KernrigError as error:
            yield Diagnosis("FAILED", "self-check", str(error))
        else:
            yield from judge(list(results))


def _show(diagnoses: Iterator[Diagnosis]) -> bool:
    """Print them as they come. True if none failed."""
    width, passed = max(60, shutil.get_terminal_size().columns), True
    for state, subject, detail in diagnoses:
        head = f"{state:<7}{subject:<19}"
        lines = textwrap.wrap(detail, width - len(head), break_long_words=False, break_on_hyphens=False)
        print(head + f"\n{' ' * len(head)}".join(lines), flush=True)
        passed &= state != "FAILED"
    return passed


def main(arguments: list[str]) -> int:
    parser = Parser("doctor", "", "What this machine can do, what is missing and how to get it. Checks the first GPU.")
    if words := store_arguments(parser.read(arguments).words).words:
        parser.error(f"unexpected argument '{words[0]}'")
    machine = probe_machine()
    passed = _show(describe(machine))
    if machine.gpus:
        device = f"cuda:{machine.gpus[0].index}"
        print(f"\nSelf-check on {device}:", flush=True)
        folder = tempfile.mkdtemp(prefix="kernrig-doctor-")
        if _show(self_check(folder, device)):
            shutil.rmtree(folder)
        else:
            passed = False
            print(f"The self-check's runs and logs are in {folder}", file=sys.stderr)
    return 0 if passed else 1
