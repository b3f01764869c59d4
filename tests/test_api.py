"""The API returns data and prints nothing."""

import pytest

from runner import api
from runner.config.schema import Mlflow
from runner.errors import ConfigError
from tests.conftest import QUICK
from tests.nccl_logs import text_log


class Ear(api.Listener):
    def __init__(self):
        self.notices, self.statuses, self.endings = [], [], []

    def notice(self, text):
        self.notices.append(text)

    def measured(self, result, is_one_of_many=False):
        self.statuses.append(result.status)

    def finished(self, finished):
        self.endings.append(finished)


def test_every_function_is_silent(measure, kernrig, capfd):
    file = kernrig.write("s.yaml", "kind: python\ncall: time.sleep\naxes: {s: [0, 0.0, -1]}\nargs: [s]")
    request, ear = api.Request(file.name, QUICK), Ear()
    assert [case.name for case in api.plan(request).cases] == ["s[s=0]", "s[s=-1]"]

    finished = api.run(request, ear)
    assert finished.exit_code == 1
    assert ear.statuses == ["ok", "error"]
    assert ear.endings == [finished]
    assert "they are one case" in ear.notices[0]
    assert finished.runs[0].info.command == ["kernrig", "s.yaml", *QUICK]
    assert list(api.load(finished).status) == ["ok", "error"]

    assert [result.status for result in api.resume(finished, failed=True).results] == ["ok", "error"]
    assert [each.verdict for each in api.compare(finished, finished).verdicts] == ["inconclusive", "failed"]
    assert [each.verdict for each in api.ab(request, request, max_rounds=1).verdicts] == ["inconclusive", "failed"]
    assert len(api.import_log(kernrig.write("a.log", text_log()), mlflow=Mlflow(enabled=False)).results) == 4
    with pytest.raises(ConfigError, match=r"absent\.yaml"):
        api.run(api.Request("absent.yaml"))
    assert capfd.readouterr() == ("", "")


def test_a_warning_has_its_code_beside_its_text(measure):
    (result,) = measure("bench.b={kind: python, call: time.time}", "measure.timer=event").results
    assert "timer needs a GPU" in dict(zip(result.warning_codes, result.warnings, strict=True))["timer_needs_gpu"]
