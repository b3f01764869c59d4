"""Every launched process but the first: it runs those of its own cases that the first host names."""

import base64
import os
import queue
import re
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from functools import partial
from ipaddress import IPv4Address
from secrets import token_hex
from typing import Any

import psutil

from runner.config.schema import Config
from runner.config.settings import Timeout
from runner.config.stored import load_config, secrets_in_use, secrets_of
from runner.errors import ClusterError, KernrigError
from runner.execute import letters
from runner.execute.addresses import interface_towards, machine_id, own_address
from runner.execute.agreement import Fingerprint, find_copies, fingerprint, move_paths
from runner.execute.host import Exited, File, Lost, Output, WorkerEvent
from runner.execute.launchers import Launched
from runner.execute.link import BEAT_S, Link, lost_after_s
from runner.execute.local import LocalHost
from runner.execute.own_jobs import OwnCase, OwnJobs, not_named
from runner.execute.profilers import reports_folder
from runner.execute.variables import LOOPBACK
from runner.results.writer import writing
from runner.units import format_duration

_PIECE_BYTES = 1 << 20  # the store takes values of 8 MiB at most
_LEADER = 0
_CONTROL = re.compile(r"[\0-\t\x0b-\x1f\x7f-\x9f]")  # a terminal would act on them
_GRACE_S = 10.0  # the first host knows best who is missing, so it gets the time to say so


class _Follower:
    def __init__(
        self, launched: Launched, key: bytes, local: LocalHost, configs: Sequence[Config], secrets: Mapping[str, Any]
    ) -> None:
        self._launched = launched
        self._local = local
        self._ours = fingerprint(configs) if configs else Fingerprint()
        self._jobs = OwnJobs(configs)
        self._reports = reports_folder(configs[0] if configs else Config())
        self._has_key = bool(key)
        self._secrets = {**os.environ, **secrets}
        for config in configs:  # the jobs that are sent are made from these
            self._secrets |= dict(secrets_in_use(config)) | secrets_of(config)
        self._init_s = (configs[0].timeout if configs else Timeout()).init_s
        self._patience_s = float("inf")  # until our own relay is up
        self._welcomed = False
        self._paths: dict[str, str] = {}
        self._workers: dict[int, tuple[int, OwnCase | None]] = {}  # by the leader's numbers: ours, and what it is for
        self._inbox: queue.SimpleQueue[letters.Letter] = queue.SimpleQueue()
        self.link = Link(launched, key, self._init_s, self._inbox.put)

    def _forward(self, worker: int, event: WorkerEvent) -> None:
        send = partial(self.link.send, _LEADER)
        match event:
            case Output():
                send(letters.WorkerOutput(worker=worker, text=event.text, is_stack=event.is_stack))
            case Exited():
                send(letters.WorkerExited(worker=worker, code=event.code))
            case Lost():
                send(letters.Leaving(reason=event.reason))
            case File(is_private=True):
                folder = self._reports / token_hex(16)
                with writing(folder):
                    folder.mkdir(0o700, parents=True)
                    path = shutil.move(event.path, folder / event.path.name)
                send(letters.FileKept(worker=worker, folder=folder.name, name=event.path.name, path=str(path)))
            case File():
                piece_of_file = partial(letters.FilePiece, worker=worker, name=event.path.name)
                with event.path.open("rb") as file:
                    while piece := file.read(_PIECE_BYTES):
                        send(piece_of_file(data=base64.b64encode(piece).decode(), is_last=False))
                send(piece_of_file(data="", is_last=True))
                event.path.unlink()
            case _:
                send(letters.WorkerMessage(worker=worker, message=event))

    def _welcome(self, letter: letters.Welcome) -> None:
        self._welcomed, self._patience_s = True, lost_after_s(letter.lost_after_s)
        if self._local.interface == LOOPBACK and letter.interface in psutil.net_if_addrs():  # we share its node
            self._local.interface = letter.interface
        self._paths = dict(zip(letter.paths, self._ours.paths, strict=False))

    def _add_job(self, letter: letters.AddJob) -> None:
        if not self._has_key:
            raise not_named("a config")
        paths = self._paths
        if not paths.keys() >= set(letter.files.paths):
            paths = find_copies(letter.files, letter.anchors)
        move_paths(letter.config, paths)
        self._jobs.add(letter.number, load_config(letter.config, self._secrets), letter.tree)

    def _start(self, letter: letters.StartWorker) -> None:
        if letter.name.values is None:
            case, startup = None, self._jobs.probe(letter.name)
        else:
            case = self._jobs.case(letter.name)
            startup = case.orders.startup(None, case.values, case.env, letter.spans_hosts)
        self._workers[letter.worker] = (self._local.start(startup, partial(self._forward, letter.worker)), case)

    def _tell_worker(self, letter: letters.AboutWorker) -> None:
        if letter.worker not in self._workers:
            raise not_named("a worker")
        worker, case = self._workers[letter.worker]
        match letter:
            case letters.JoinGroup() if case:
                self._local.send(worker, case.join(letter.place, self._launched.store))
            case letters.RunCase() if case:
                self._local.send(worker, self._jobs.case(letter.name).task(letter.work, case))
            case letters.Prompt():
                self._local.send(worker, letter.message)
            case letters.DumpStack():
                self._local.dump_stack(worker)
            case letters.KillWorker():
                self._local.kill(worker)
            case _:
                raise not_named("an order")

    def _obey(self, letter: letters.Letter) -> None:
        match letter:
            case letters.Loaded():
                self._patience_s = self._init_s + _GRACE_S
            case letters.Welcome():
                self._welcome(letter)
            case letters.AddJob():
                self._add_job(letter)
            case letters.StartWorker():
                self._start(letter)
            case letters.AboutWorker():
                self._tell_worker(letter)
            case letters.Broken():
                raise self._alone(letter.reason)

    def _alone(self, cause: str) -> ClusterError:
        place = f"the first host at {self._launched.address}:{self._launched.port}"
        if self._welcomed:
            return ClusterError(f"lost {place}: {cause}")
        limit = f"timeout.init={format_duration(self._init_s)}"
        return ClusterError(f"could not join {place} within {limit}: {cause}{self.link.remark}")

    def serve(self) -> tuple[int, str | None]:
        launched, interface = self._launched, interface_towards(self._launched.address)
        self._local.interface = interface
        hello = letters.Hello(
            host=socket.gethostname(),
            machine=machine_id(launched.address),
            node=launched.node,
            size=launched.size,
            address=IPv4Address(address) if (address := own_address(interface)) else None,
            fingerprint=self._ours,
        )
        self.link.send(_LEADER, hello)
        heard_at = beat_at = time.monotonic()
        while True:
            try:
                letter = self._inbox.get(timeout=BEAT_S / 2)
            except queue.Empty:
                if time.monotonic() - heard_at > self._patience_s:
                    raise self._alone(f"nothing was heard for {format_duration(self._patience_s)}") from None
            else:
                heard_at = time.monotonic()
                if isinstance(letter, letters.Finish):
                    return letter.code, letter.reason
                self._obey(letter)
            if self._welcomed and time.monotonic() - beat_at >= BEAT_S:
                beat_at = time.monotonic()
                self.link.send(_LEADER, letters.Alive())


def follow(
    launched: Launched, key: bytes, local: LocalHost, configs: Sequence[Config], secrets: Mapping[str, Any]
) -> int:
    """Serve until the first host has finished, and give its exit code. `configs` are those of this host's command."""
    follower = _Follower(launched, key, local, configs, secrets)
    try:
        code, reason = follower.serve()
        follower.link.send(_LEADER, letters.Leaving(reason="it has finished"))
    except BaseException as error:
        follower.link.send(_LEADER, letters.Leaving(reason=str(error) or "it was interrupted"))
        raise
    finally:
        follower.link.close()
    if reason:
        failure = KernrigError(_CONTROL.sub("", reason))
        failure.exit_code = code
        raise failure
    return code
