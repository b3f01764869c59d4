"""Looking into a store with MLflow's own client, and standing between kernrig and a server."""

import contextlib
import http.client
import http.server
import json
import os
import socket
import threading
import time
from urllib.parse import urlsplit

from runner.config.schema import Mlflow
from runner.mlflow.connection import store_spec
from runner.mlflow.publisher import Publisher
from runner.mlflow.store import Store

PASSWORD = "correct-horse-battery"  # of every user of `guarded_server`


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _place(run):
    return run.data.tags.get("kernrig.order", run.info.run_name)


class Copy:
    """An experiment, in an outputs folder's store or at a URL."""

    def __init__(self, place, experiment="kernrig"):
        from mlflow import MlflowClient

        self.client = MlflowClient(place if isinstance(place, str) else f"sqlite:///{place}/mlflow.db")
        self.experiment = self.client.get_experiment_by_name(experiment)

    def runs(self):
        return sorted(self.client.search_runs([self.experiment.experiment_id]), key=_place)

    def statuses(self):
        return [run.info.status for run in self.runs()]

    def curve(self, run, metric="time_us"):
        return sorted((point.step, point.value) for point in self.client.get_metric_history(run.info.run_id, metric))

    def artifacts(self, run, folder=None):
        return sorted(entry.path for entry in self.client.list_artifacts(run.info.run_id, folder))


def publish(runs, output_dir, **settings):
    """The line that a run would print."""
    with Publisher(Mlflow(**settings), output_dir) as publisher:
        for run in runs:
            publisher.complete(run)
        line = publisher.finish(runs)
    assert publisher.problem is None
    return line


class Killed(BaseException):
    pass


class InProcess:
    """Takes the place of a `Connection`, with the store in this process. The fixture `in_process` sets it up."""

    operations = Store
    calls_left = None  # to MLflow, once the store is open. The next one raises `Killed`.

    def __init__(self, address, is_measuring=False):
        self._is_open = False
        with contextlib.chdir("."):
            self._store = self.operations(store_spec(address, 0), self._count)
        os.environ.pop("MLFLOW_TRACKING_URI", None)  # MLflow has set it, and kernrig would take it for the user's
        self._is_open = True

    def _count(self):
        if self._is_open and InProcess.calls_left is not None:
            if InProcess.calls_left == 0:
                raise Killed
            InProcess.calls_left -= 1

    def experiment_id(self):
        return self._store.experiment.id

    def call(self, name, **arguments):
        return getattr(self._store, name)(**json.loads(json.dumps(arguments)))

    def close(self, graceful=False):
        pass


@contextlib.contextmanager
def killed_after(calls):
    """Stop a copy in this process after so many calls to MLflow, or never if that is None."""
    InProcess.calls_left = calls
    try:
        with contextlib.suppress(Killed):
            yield
    finally:
        InProcess.calls_left = None


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        server = self.server
        server.authorizations.add(self.headers["Authorization"])
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        server.requests.append((self.command, urlsplit(self.path).path))
        if server.answers and (status := server.answers(self.path)):
            self.send_error(status)
            return
        time.sleep(server.delays.pop(0) if server.delays else 0)
        if server.dies_at and server.dies_at(self.path):
            server.dead = True
        if server.dead:
            return
        with contextlib.closing(http.client.HTTPConnection(server.target)) as upstream:
            headers = {name: self.headers[name] or "" for name in ("Content-Type", "Authorization")}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        self.send_response(response.status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def log_message(self, *_):
        pass


def outage(seconds, at, status=503):
    """An `answers` for a relay: from the first path that has `at` in it, every request fails for so long."""
    began = []

    def answer(path):
        if at in path and not began:
            began.append(time.monotonic())
        return status if began and time.monotonic() < began[0] + seconds else None

    return answer


@contextlib.contextmanager
def relay(url, dies_at=None, delays=(), answers=None):
    """A server in front of the real one. From the request that `dies_at` picks, it drops every connection.

    `delays` has the seconds for which it holds each of the first requests. `answers` may give a status for a path,
    which is then the answer in the real server's place.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as server:
        server.target, server.dies_at, server.dead, server.authorizations = urlsplit(url).netloc, dies_at, False, set()
        server.delays, server.answers, server.requests = list(delays), answers, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
