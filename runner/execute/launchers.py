"""Telling that torchrun or Slurm started this process, and where the others are."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from runner.errors import ConfigError

_FIRST_PORT, _PORTS = 15_000, 15_000  # below the range that the kernel hands out
_STEPS_APART = 16


@dataclass(frozen=True)
class Launched:
    index: int  # 0 leads: it plans, stores and reports
    size: int
    node: int
    address: str
    port: int
    serves: bool  # this process holds the store; under torchrun the agent does
    prefix: str  # keeps a restart's messages from those of the attempt before
    nodes: tuple[str, ...] = ()  # by name, where the launcher tells


def expand_nodelist(text: str) -> list[str]:
    """Slurm's `gpu[01-03,7],login`."""
    names = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        if not (match := re.fullmatch(r"([^\[]*)\[([\d,-]+)\](.*)", item)):
            names.append(item)
            continue
        for span in match[2].split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                names += expand_nodelist(f"{match[1]}{number:0{len(first)}d}{match[3]}")
    return names


def _typed_in_a_step(environ: Mapping[str, str]) -> bool:
    """In `srun --pty bash` only the first task has a terminal, so no other task runs what is typed there.

    A shell gives a typed command a process group of its own. A task, and a script that it runs, have the task's.
    """
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_PROCID") != "0":
        return False
    if "SLURM_TASK_PID" not in environ:
        return True
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:  # a task of an srun that was typed there inherits the variables, but not the terminal
        return False
    return environ["SLURM_TASK_PID"] != str(os.getpgrp())


def detect_launch(environ: Mapping[str, str]) -> Launched | None:
    """None for a process on its own. A launch that cannot be joined is an error, so nobody runs alone by mistake."""

    def number(name: str, default: int | None = None) -> int:
        text = environ.get(name) or ("" if default is None else str(default))
        if not text.isdecimal():
            raise ConfigError(
                f"this process is one of several, but {name} is {text or 'not set'}. Use torchrun or srun"
            )
        return int(text)

    if number("WORLD_SIZE", 1) > 1:
        index, size = number("RANK"), number("WORLD_SIZE")
        if index >= size or not environ.get("MASTER_ADDR") or not 0 < number("MASTER_PORT") < 2**16:
            raise ConfigError(
                f"WORLD_SIZE is {size}, so RANK must be below that, and MASTER_ADDR and MASTER_PORT valid"
            )
        serves = index == 0 and environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        attempt = number("TORCHELASTIC_RESTART_COUNT", 0)
        node = number("GROUP_RANK", index // max(1, number("LOCAL_WORLD_SIZE", 1)))
        return Launched(index, size, node, environ["MASTER_ADDR"], number("MASTER_PORT"), serves, f"kernrig.{attempt}")
    # A batch script has SLURM_NTASKS too, but only a step has its tasks running.
    if number("SLURM_STEP_NUM_TASKS", 1) > 1:
        if _typed_in_a_step(environ):
            return None
        nodes = tuple(expand_nodelist(environ.get("SLURM_STEP_NODELIST", "")))
        if not nodes or "TORCHELASTIC_RUN_ID" in environ:
            raise ConfigError(
                "this step has several tasks that cannot find each other. Use `srun kernrig`, or give torchrun --nnodes"
            )
        index, job, step = number("SLURM_PROCID"), number("SLURM_JOB_ID"), number("SLURM_STEP_ID", 0)
        port = _FIRST_PORT + (job * _STEPS_APART + step % _STEPS_APART) % _PORTS
        size = number("SLURM_STEP_NUM_TASKS")
        return Launched(index, size, number("SLURM_NODEID"), nodes[0], port, index == 0, f"kernrig.{job}.{step}", nodes)
    if number("OMPI_COMM_WORLD_SIZE", 1) > 1 or number("PMI_SIZE", 1) > 1:
        raise ConfigError("under mpirun each process would run alone. Use torchrun or srun")
    return None
