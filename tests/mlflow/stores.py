"""Looking into a store with MLflow's own client, and standing between kernrig and a server."""

import contextlib
import http.client
import http.server
import socket
import threading
import time
from urllib.parse import urlsplit

from runner.config.schema import Mlflow
from runner.mlflow.publisher import Publisher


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
    publisher = Publisher(Mlflow(**settings), output_dir)
    for run in runs:
        publisher.complete(run)
    line = publisher.finish(runs)
    assert publisher.problem is None
    return line


class _Relay(http.server.BaseHTTPRequestHandler):
    def relay(self):
        server = self.server
        server.authorizations.add(self.headers["Authorization"])
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        time.sleep(server.delays.pop(0) if server.delays else 0)
        if server.dies_at and server.dies_at(self.path):
            server.dead = True
        if server.dead:
            return
        with contextlib.closing(http.client.HTTPConnection(server.target)) as upstream:
            upstream.request(self.command, self.path, body, {"Content-Type": self.headers["Content-Type"] or ""})
            response = upstream.getresponse()
            data = response.read()
        self.send_response(response.status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = relay

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def relay(url, dies_at=None, delays=()):
    """A server in front of the real one. From the request that `dies_at` picks, it drops every connection.

    `delays` has the seconds for which it holds each of the first requests.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as server:
        server.target, server.dies_at, server.dead, server.authorizations = urlsplit(url).netloc, dies_at, False, set()
        server.delays = list(delays)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
