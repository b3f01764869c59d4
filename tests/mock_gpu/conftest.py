import json
from itertools import pairwise

import pytest


class Journal:
    """What the commands of one test asked of the mock GPU, in order."""

    def __init__(self, path):
        self._path = path

    def events(self, *names):
        entries = map(json.loads, self._path.read_text().splitlines() if self._path.exists() else [])
        return [entry for entry in entries if entry["event"] in names]

    def timed(self):
        """The name and the kind of stream of what ran between each pair of events, where anything did."""
        return [[(each["name"], each["stream"]) for each in lap["work"]] for lap in self.events("timed") if lap["work"]]

    def timed_replays(self):
        """The names of what ran between the events round each replay of a graph, one process after the other.

        On a slow host, direct calls follow the samples to look for work on other streams.
        """
        entries = sorted(self.events("replay", "timed"), key=lambda entry: entry["pid"])
        laps = [lap for before, lap in pairwise(entries) if (before["event"], lap["event"]) == ("replay", "timed")]
        return [[step["name"] for step in lap["work"]] for lap in laps]


@pytest.fixture(autouse=True)
def journal(tmp_path_factory, monkeypatch):
    state = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("MOCK_GPU_STATE", str(state))
    journal = Journal(state / "journal")
    yield journal
    # NVRTC asks for an export table, and does without it.
    assert {entry["name"] for entry in journal.events("unsupported")} <= {"cuGetExportTable"}
