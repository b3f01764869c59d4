"""Telling a launch from the environment."""

import re
import socket

import pytest

from runner.cli.main import COMMANDS, main
from runner.errors import ConfigError
from runner.launch.multinode.detect import (
    Launched,
    detect_launch,
    expand_nodelist,
    interface_towards,
    listening_address,
    machine_id,
    store_address,
)

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "29500", "LOCAL_WORLD_SIZE": "2"}
SRUN = {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "gpu[09-10]",
    "SLURM_PROCID": "2",
    "SLURM_NODEID": "1",
    "SLURM_JOB_ID": "67108863",
    "SLURM_STEP_ID": "0",
}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("solo", ["solo"]),
        ("gpu[08-10,7],login", ["gpu08", "gpu09", "gpu10", "gpu7", "login"]),
        ("n[9-10]", ["n9", "n10"]),
        ("r[1-2]n[01-02]-ib", ["r1n01-ib", "r1n02-ib", "r2n01-ib", "r2n02-ib"]),
        ("a-1.site,b[3]", ["a-1.site", "b3"]),
        ("", []),
    ],
)
def test_node_lists(text, names):
    assert expand_nodelist(text) == names


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"WORLD_SIZE": "1", "RANK": "0"},
        {"WORLD_SIZE": ""},
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_ID": "5"},  # a batch script
        {**SRUN, "SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "8"},
        {**SRUN, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"},  # srun --pty bash
        {**SRUN, **TORCHRUN, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"},  # the same under enroot's hook
        {**SRUN, "SLURM_STEP_NUM_TASKS": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "head"},
    ],
)
def test_a_process_on_its_own(environ):
    assert detect_launch(environ) is None


def test_the_first_process_holds_the_store_unless_torchrun_does():
    assert detect_launch(TORCHRUN).serves
    assert not detect_launch({**TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE": "True"}).serves
    third = detect_launch({**TORCHRUN, "RANK": "2"})
    assert (third.index, third.size, third.serves) == (2, 4, False)
    assert detect_launch({**TORCHRUN, "TORCHELASTIC_RESTART_COUNT": "1"}).prefix != third.prefix


def test_srun_meets_on_the_first_node_at_a_port_of_the_steps_own():
    launched = detect_launch(SRUN)
    assert (launched.index, launched.size, launched.node, launched.address) == (2, 4, 1, "gpu09")
    steps = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(900, 1000) for step in range(4)]
    ports = {detect_launch({**SRUN, **step}).port for step in steps}
    assert len(ports) == len(steps) and all(1024 < port < 32768 for port in ports)


@pytest.mark.parametrize("more", [{}, {"MASTER_PORT": "12340"}, {"RANK": "2"}, {"WORLD_SIZE": "16"}])
def test_what_a_batch_script_exports_leaves_the_ranks_to_slurm(more):
    launched = detect_launch({**SRUN, "WORLD_SIZE": "4", "MASTER_ADDR": "gpu09-ib", **more})
    assert (launched.index, launched.size, launched.address) == (2, 4, "gpu09-ib")
    assert launched.port == int(more.get("MASTER_PORT", detect_launch(SRUN).port))


def test_torchrun_inside_srun_goes_by_torchrun():
    assert detect_launch({**SRUN, **TORCHRUN}).address == "head"


@pytest.mark.parametrize(
    "environ",
    [
        {"WORLD_SIZE": "2"},
        {**TORCHRUN, "RANK": "4"},
        {**TORCHRUN, "MASTER_ADDR": ""},
        {**TORCHRUN, "MASTER_PORT": "http"},
        {**TORCHRUN, "MASTER_PORT": "70000"},
        {**SRUN, "SLURM_STEP_NODELIST": ""},
        {**SRUN, "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"},  # torchrun without --nnodes on each node
        {"OMPI_COMM_WORLD_SIZE": "2"},
    ],
)
def test_a_launch_that_cannot_be_joined_is_never_a_run_alone(environ):
    with pytest.raises(ConfigError):
        detect_launch(environ)


def test_every_flag_gets_past_torchruns_parser(capsys):
    """argparse refuses a flag that abbreviates two of its own, even among the script's arguments."""
    from torch.distributed.run import parse_args

    for command in ([], *([name] for name in COMMANDS)):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
    flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", capsys.readouterr().out))
    assert {"-m", "--multirun", "--profile", "--json", "--failed", "-cd"} <= flags
    for flag in flags:
        assert parse_args(["--nnodes=2", "-m", "runner", flag, "a=1"]).training_script_args == [flag, "a=1"]


def test_the_first_hosts_name_is_looked_up_until_it_resolves_and_never_again(monkeypatch):
    lookups = []

    def getaddrinfo(name, port, type):
        lookups.append(name)
        if len(lookups) == 1:
            raise socket.gaierror
        return [(socket.AF_INET, type, 0, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    launched = Launched(0, 2, "first.invalid", 29500, True, "kernrig.0", is_one_node=True)
    assert interface_towards(launched.address) is None
    address = store_address(launched)
    assert (listening_address(address), interface_towards(address)) == ("127.0.0.1", "lo")
    assert machine_id(address).endswith("127.0.0.1")
    assert lookups == ["first.invalid"] * 2
