"""What a process that reaches a launch's network can learn and do."""

import os
import sys
from pathlib import Path

import pytest

from tests.cluster.network import BIN, PORT, wait_for
from tests.conftest import QUICK

pytestmark = pytest.mark.slow

STRANGER = [sys.executable, Path(__file__).with_name("stranger.py")]
KEY = {"KERNRIG_KEY": "swordfish-key-0123456789"}
SUBJECTS = """
import os, socket, time
from pathlib import Path

def step(url, number):
    host = socket.gethostname()
    assert "KERNRIG_KEY" not in os.environ
    assert os.environ["MY_TOKEN"] == f"swordfish-of-{host}" and url == f"https://me:swordfish-in-{host}@example.invalid"
    print(os.environ["MY_TOKEN"], os.environ["SHELL_PASSWORD"])
    Path("held").touch()
    while Path("hold").exists():
        time.sleep(0.02)
    if number == 2 and not Path("mended").exists():
        raise ValueError(repr(os.environ["MY_TOKEN"]))
"""
WORK = """
bench:
  work:
    kind: python
    call: subjects.py:step
    axes: {number: [1, 2], world_size: 2, url: "${oc.env:URL}"}
    args: [url, number]
"""


def variables(host):
    return {"SHELL_PASSWORD": f"swordfish\\{host.name}", "URL": f"https://me:swordfish-in-{host.name}@example.invalid"}


def launch(net, *arguments, env=None, size=2):
    return [
        net.by_hand(rank, size, *arguments, f"env.MY_TOKEN=swordfish-of-{host.name}", env=variables(host) | (env or {}))
        for rank, host in enumerate(net.hosts[:size])
    ]


def prepare(net, config=WORK):
    for host in net.hosts:
        (host.folder / "subjects.py").write_text(SUBJECTS)
        (host.folder / "work.yaml").write_text(config)
    capture = net.switch.folder / "capture"
    net.switch.start(*STRANGER, "listen", capture)
    wait_for(capture.exists, "the tap")
    return capture


def listeners(host):
    return [line.split()[3] for line in host.shell(f"ss --no-header -lnt sport = :{PORT}").splitlines()]


def test_no_secret_leaves_its_host_and_the_store_has_one_address(network):
    net = network(2)
    first, capture = net.hosts[0], prepare(net)
    first.shell("ip link add name other type veth peer name end && ip address add 10.78.0.1/24 dev other")
    first.shell("ip route add default via 10.77.0.2")
    (first.folder / "hold").touch()
    launches = launch(net, "work.yaml", *QUICK)
    wait_for((first.folder / "held").exists, "a case")
    assert listeners(first) == [f"{first.address}:{PORT}"]
    (first.folder / "hold").unlink()
    for started in launches:
        started.wait(code=1)
    assert [(result["status"], "<redacted>" in (result["reason"] or "")) for result in first.results()] == [
        ("ok", False),
        ("error", True),
    ]
    assert b"<redacted> <redacted>" in capture.read_bytes() and b"swordfish" not in capture.read_bytes()
    assert not [
        path for path in first.folder.glob("outputs/2*/**/*.*") if path.is_file() and b"swordfish" in path.read_bytes()
    ]


def test_a_launch_on_loopback_listens_nowhere_else(network):
    (host,) = network(1).hosts
    place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(PORT)}
    host.start(BIN / "kernrig", "bench=barrier", *QUICK, env=place)
    assert wait_for(lambda: listeners(host), "the store") == [f"127.0.0.1:{PORT}"]


def test_a_stranger_in_the_first_hosts_place_gets_only_the_hosts_own_cases_run(network):
    net = network(4)
    for host in net.hosts:
        (host.folder / "work.yaml").write_text("{kind: python, call: os.mkdir, axes: {name: own}, args: [name]}")
    net.hosts[0].start(*STRANGER, "lead", net.hosts[0].address, PORT)
    launches = [net.by_hand(rank, 4, "work.yaml", *QUICK) for rank in (1, 2, 3)]
    assert "asked for a config that this host's own command does not name" in launches[0].wait(code=1).stderr
    assert "asked for a value of name that" in launches[1].wait(code=1).stderr
    wait_for((net.hosts[3].folder / "own").exists, "the host's own case")
    assert not any((host.folder / "intruded").exists() for host in net.hosts)


def test_with_a_key_resume_is_signed_and_a_stranger_is_not_heard(network):
    net = network(3)
    first, second, third = net.hosts
    capture = prepare(net, WORK.replace('"${oc.env:URL}"', "none"))
    for host in net.hosts:
        (host.folder / "subjects.py").write_text(SUBJECTS.replace(" and url ==", " or url =="))
    for started in launch(net, "work.yaml", *QUICK):
        started.wait(code=1)
    for host in net.hosts:
        (host.folder / "mended").touch()
    (first.folder / "held").unlink()
    (first.folder / "hold").touch()
    launches = launch(net, "resume", "--failed", env=KEY)
    wait_for((first.folder / "held").exists, "the case")
    third.start(*STRANGER, "meddle", first.address, PORT).wait()
    (first.folder / "hold").unlink()
    for started in launches:
        started.wait()
    assert [result["status"] for result in first.results()] == ["ok", "error", "ok"]
    assert b"intruded" in capture.read_bytes() and not (second.folder / "intruded").exists()
    assert b"swordfish" not in capture.read_bytes()


def test_hosts_with_different_keys_are_told(network):
    net = network(2)
    arguments = ["bench=barrier", "timeout.init=15s", *QUICK]
    launches = [net.by_hand(0, 2, *arguments, env=KEY), net.by_hand(1, 2, *arguments)]
    assert "a process with another KERNRIG_KEY" in launches[0].wait(code=1).stderr
    launches[1].wait(code=1)


def test_trials_need_the_key_and_run_on_all_hosts_with_it(network):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    net = network(2)
    search = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "objective=time_us", "size=choice(1KiB,2KiB)"]
    arguments = [*search, "bench=all_reduce", "world_size=2", *QUICK]
    for started in [net.by_hand(rank, 2, *arguments) for rank in range(2)]:
        assert "for a sweeper's trials" in started.wait(code=2).stderr
    for started in [net.by_hand(rank, 2, *arguments, env=KEY) for rank in range(2)]:
        started.wait()
    assert [[rank["host"] for rank in result["ranks"]] for result in net.hosts[0].results()] == [["node0", "node1"]] * 2


NSYS = """#!/bin/bash
shift
while [[ $1 == --* ]]; do [[ $1 == --output=* ]] && report=${1#*=}.nsys-rep; shift; done
"$@"
cat /proc/[0-9]*/environ 2>/dev/null | grep -az ^A_TOKEN= > "$report"
"""


def test_a_report_of_nsys_does_not_cross_the_network_or_reach_mlflow(network, tmp_path):
    """The stand-in does what the real one does: it records the environments of other processes."""
    net = network(2)
    (first, second), capture = net.hosts, prepare(net)
    (tmp_path / "nsys").write_text(NSYS)
    (tmp_path / "nsys").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "A_TOKEN": "swordfish"}
    for outputs, ending in (("outputs", ".txt"), (tmp_path / "shared", "")):
        arguments = ["bench=barrier", "world_size=2", "profile=nsys", f"output_dir={outputs}"]
        for started in [net.by_hand(rank, 2, *arguments, env=env) for rank in range(2)]:
            started.wait()
        (result,) = first.results(Path(outputs, "latest"))
        assert [name.partition(".rank")[2] for name in result["files"] if name.startswith("traces/")] == [
            "0.profile.nsys-rep",
            f"1.profile.nsys-rep{ending}",
        ]
    (note,) = first.folder.glob("outputs/latest/traces/*.txt")
    (left,) = second.folder.glob("outputs/.reports/*/*")
    assert str(left) in note.read_text() and "node1" in note.read_text()
    files = [*first.folder.glob("outputs/**/*"), *tmp_path.glob("shared/**/*"), left]
    holding = {path.resolve() for path in files if path.is_file() and b"swordfish" in path.read_bytes()}
    assert len(holding) == 4 and not any(path.stat().st_mode & 0o077 for path in holding)
    assert b"swordfish" not in capture.read_bytes()
