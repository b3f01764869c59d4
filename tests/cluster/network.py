"""Hosts on one machine: network namespaces on a bridge, each with its own name and a folder that only it can see.

No namespace has a name in the file system. Each lasts as long as its processes, so test runs cannot collide.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN = Path(sys.executable).parent
PORT = 29500


def wait_for(condition, what, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def why_no_namespaces():
    if absent := [tool for tool in ("unshare", "nsenter", "ip", "tc", "ss") if not shutil.which(tool)]:
        return f"needs {', '.join(absent)}"
    trial = "ip link add name br0 type bridge && ip link add name v0 type veth peer name v1 && mount -t tmpfs none /mnt"
    done = subprocess.run(["unshare", "--net", "--uts", "--mount", "sh", "-c", trial], capture_output=True, text=True)
    return f"cannot make network namespaces: {done.stderr.strip()}" if done.returncode else None


class Started:
    """A command on a host. Its output goes to files, so that a survivor cannot hold a pipe open."""

    def __init__(self, command, env):
        self._files = [tempfile.TemporaryFile(), tempfile.TemporaryFile()]  # noqa: SIM115
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=self._files[0], stderr=self._files[1]
        )

    def _text(self, index):
        return os.pread(self._files[index].fileno(), 1 << 24, 0).decode(errors="replace")

    stdout = property(lambda self: self._text(0))
    stderr = property(lambda self: self._text(1))

    def wait(self, code=0, timeout_s=300):
        try:
            self.process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running:\n{self.stdout}{self.stderr}") from None
        assert self.process.returncode == code, f"exit {self.process.returncode}\n{self.stdout}{self.stderr}"
        return self


class Host:
    def __init__(self, name, address, folder):
        self.name, self.address, self.folder = name, address, folder
        folder.mkdir(parents=True)
        # cat ends with its input, and so with this process, however that ends.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._namespace != os.readlink("/proc/self/ns/net")
        self._started = []
        self.shell(f"echo {name} > /proc/sys/kernel/hostname && ip link set lo up")

    def enter(self, *command, folder=None):
        inside = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*inside, "env", f"--chdir={folder or self.folder}", *map(str, command)]

    def shell(self, script):
        done = subprocess.run(self.enter("sh", "-ec", script), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *command, env=None, folder=None):
        variables = {**os.environ, "COLUMNS": "120", "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(self.folder)}
        self._started.append(Started(self.enter(*command, folder=folder), {**variables, **(env or {})}))
        return self._started[-1]

    def processes(self):
        """By id, the command lines of all that lives in this host's namespace."""
        commands = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(entry / "ns/net") == self._namespace and int(entry.name) != self.pid:
                    commands[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        return commands

    def kill(self):
        while living := self.processes():
            # All are stopped first, or one could still tell of another's death.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in living:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            time.sleep(0.02)

    def results(self, run="outputs/latest"):
        files = sorted((self.folder / run).resolve().rglob("results.jsonl"))
        return [json.loads(line) for path in files for line in path.read_text().splitlines()]

    def close(self):
        self.kill()
        for started in self._started:
            started.process.wait()
        self._holder.communicate()


class Network:
    def __init__(self, folder, count):
        self.switch = Host("switch", None, folder / "switch")
        self.hosts = [Host(f"node{index}", f"10.77.0.{index + 1}", folder / f"node{index}") for index in range(count)]
        self.switch.shell("ip link add name bridge0 type bridge && ip link set bridge0 up")
        for host in self.hosts:
            self._plug_in(host)

    def _plug_in(self, host):
        self.switch.shell(
            f"ip link add name {host.name} type veth peer name eth0 netns {host.pid}\n"
            f"ip link set {host.name} master bridge0 up"
        )
        others = [other for other in self.hosts if other is not host]
        # As on Debian, a host's own name means loopback, which misleads gloo.
        names = ["127.0.0.1 localhost", f"127.0.1.1 {host.name}", *(f"{one.address} {one.name}" for one in others)]
        (host.folder / ".hosts").write_text("\n".join(names) + "\n")
        (host.folder / ".nsswitch").write_text("passwd: files\ngroup: files\nhosts: files\n")
        host.shell(
            f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up\n"
            "mount --bind .hosts /etc/hosts && mount --bind .nsswitch /etc/nsswitch.conf\n"
            + "".join(f"mount -t tmpfs -o ro none {other.folder}\n" for other in others)
        )

    def link(self, host, up):
        """At the switch's port, so that the host sees only silence."""
        self.switch.shell(f"ip link set {host.name} {'master bridge0' if up else 'nomaster'}")

    def shape(self, mbit):
        for host in self.hosts:
            host.shell(f"tc qdisc replace dev eth0 root tbf rate {mbit}mbit burst 32kb latency 50ms")

    def limit(self, host, inbound_mbit, outbound_mbit):
        queue = "root tbf burst 32kb latency 400ms rate"
        self.switch.shell(f"tc qdisc replace dev {host.name} {queue} {inbound_mbit}mbit")
        host.shell(f"tc qdisc replace dev eth0 {queue} {outbound_mbit}mbit")

    def torchrun(self, *arguments, per_node=None, env=None):
        """Start torchrun on every host. `per_node` has the number of processes on each."""
        launches = []
        for index, host in enumerate(self.hosts):
            place = [f"--nnodes={len(self.hosts)}", f"--node-rank={index}", "--master-addr=node0"]
            options = [*place, f"--nproc-per-node={per_node[index] if per_node else 1}"]
            launches.append(host.start(BIN / "torchrun", *options, "-m", "runner", *arguments, env=env))
        return launches

    def by_hand(self, rank, size, *arguments, env=None):
        """With torchrun's variables but not its agent, which saves an import of torch and keeps our exit code."""
        place = {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "node0", "MASTER_PORT": str(PORT)}
        return self.hosts[rank].start(BIN / "kernrig", *arguments, env={**place, **(env or {})})

    def assert_nothing_is_left(self):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not any(host.processes() for host in self.hosts), "processes to end", 20)
        assert [line for host in self.hosts for line in host.processes().values()] == []

    def close(self):
        for host in (*self.hosts, self.switch):
            host.close()
