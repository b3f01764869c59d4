import json
import re
import socket
import urllib.request

import psutil
import pytest

from runner.config.schema import Mlflow
from runner.mlflow import ui
from runner.mlflow.address import resolve
from tests.browser import needs_chromium, open_page
from tests.folders import SIZES, all_reduce, make_run, make_sweep, result
from tests.mlflow.stores import Copy, free_port, publish

pytestmark = pytest.mark.slow

CHARTS = """() => [...document.querySelectorAll('.js-plotly-plot')].map(chart => ({
    scale: chart.layout.xaxis.type,
    width: chart.clientWidth,
    colours: [...chart.querySelectorAll('.scatterlayer .js-line')].map(line => line.style.stroke),
    drawn: chart.querySelectorAll('.scatterlayer .js-line').length,
    curves: [...new Map(chart.data.map(curve => [curve.uuid, [curve.x, curve.y]])).values()],
}))"""


def charts(page, link, curves, count=2):
    page.goto(link)
    page.wait_for_function(f"({CHARTS})().filter(chart => chart.drawn >= {curves}).length == {count}")
    return page.evaluate(CHARTS)


def times(scale):
    return [SIZES, [scale * (100 + size / 1000) for size in SIZES]]


@needs_chromium
def test_a_sweeps_link_opens_on_its_curves_and_two_runs_can_be_compared(tmp_path, server, in_process):
    settings = {"uri": server, "experiment": "browser"}
    publish([make_run(tmp_path, all_reduce(scale=7))], tmp_path, **settings)
    skipped = all_reduce(8, status="skipped")
    jobs = make_sweep(tmp_path, [({"seed": 1}, all_reduce() + skipped), ({"seed": 2}, all_reduce(scale=2))])
    link = publish(jobs, tmp_path, **settings).removeprefix("Curves: ")
    copy = Copy(server, "browser")
    pair = [
        run.info.run_id for run in copy.runs() if run.data.tags["kernrig.status"] == "ok" and "seed" in run.data.params
    ]
    with open_page(height=1600) as page:
        bandwidth, time = charts(page, link, curves=2)
        assert (bandwidth["scale"], time["scale"]) == ("log", "log")
        assert sorted(time["curves"]) == [times(1), times(2)]
        assert page.get_by_text("2 matching runs").is_visible()

        page.goto(f'{server}/#/compare-runs?runs={json.dumps(pair)}&experiments=["{copy.experiment.experiment_id}"]')
        page.get_by_role("link", name="best.time_us").wait_for()
        for best in ("101", "202"):
            page.get_by_text(re.compile(rf"^{best}(\.0\d*)?$")).first.wait_for()

        page.goto(f"{server}/#/experiments/{copy.experiment.experiment_id}/runs/{pair[0]}/artifacts/plot.svg")
        page.wait_for_function("[...document.images].some(it => it.src.startsWith('blob:') && it.width > 400)")


@needs_chromium
def test_a_laptop_shows_the_speed_up_in_distinct_colours_and_a_failure_with_its_log(tmp_path, server, in_process):
    results = [
        result(axes={"n": n, "variant": f"v{rank}"}, time_us=8 / rank, x="n", baseline="v1")
        for rank in range(1, 9)
        for n in (0, 1, 2)
    ]
    run = make_run(tmp_path, [*results, result("broken", status="error", reason="it <b>broke", files=["logs/a.log"])])
    (run.path / "logs").mkdir(exist_ok=True)
    (run.path / "logs/a.log").write_text("its last words")
    lines = publish([run], tmp_path, uri=server, experiment="laptop").splitlines()
    failure, curves = (line.partition(": ")[2] for line in lines)
    with open_page(1280, 800) as page:
        (first,) = charts(page, curves, curves=8, count=1)
        assert sorted(first["curves"]) == [[[0, 1, 2], [pytest.approx(rank)] * 3] for rank in range(1, 9)]
        assert (first["scale"], len(set(first["colours"]))) == ("linear", 8)
        assert first["width"] > 320  # beside MLflow's Assistant, which a first visit opens
        page.goto(failure)
        page.get_by_text("broken: error: it <b>broke").wait_for()
        page.goto(failure.replace("?", "/artifacts/logs/a.log?"))
        page.get_by_text("its last words").wait_for()


@needs_chromium
def test_ui_serves_the_embedded_store_on_loopback_and_overlays_runs(kernrig, outputs):
    old, new = make_run(outputs, all_reduce()), make_run(outputs, all_reduce(scale=3))
    port = free_port()
    process = kernrig.start("ui", old.id, "latest", "--port", port)
    try:
        link = process.stdout.readline().removeprefix("Curves: ").strip()
        assert link.startswith(f"http://127.0.0.1:{port}/#/"), process.stderr.read()
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {one.laddr for member in family for one in member.net_connections() if one.status == "LISTEN"}
        assert listening == {("127.0.0.1", port)}
        with open_page(height=1600) as page:
            assert sorted(charts(page, link, curves=2)[1]["curves"]) == [times(1), times(3)]
            assert f"Curves: http://127.0.0.1:{port}/#/" in kernrig("sync", "latest").stdout
            assert kernrig("ui", old.id, "latest", "--port", port).stdout.startswith(f"Curves: {link}\n")
            page.goto("about:blank")
            page.goto(link.replace("compareRunsMode=CHART", "compareRunsMode=TABLE"))
            page.get_by_role("columnheader", name="last.at").first.wait_for()
        (logged,) = [run for run in Copy(outputs).runs() if run.data.tags["kernrig.run"] == new.id]
        url = f"http://127.0.0.1:{port}/get-artifact?path=results.jsonl&run_uuid={logged.info.run_id}"
        with urllib.request.urlopen(url) as response:
            assert response.read() == (new.path / "results.jsonl").read_bytes()
    finally:
        process.terminate()
        process.communicate(timeout=60)
    assert process.returncode == 143
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in psutil.wait_procs(family, timeout=5)[1])


@needs_chromium
def test_a_link_leads_into_the_workspace_on_a_server_that_has_them(kernrig, outputs, server, monkeypatch):
    make_run(outputs, all_reduce())
    assert "workspace=" not in kernrig("sync", f"mlflow.uri={server}", "mlflow.experiment=no workspaces").stdout
    url = ui.local_url(port := free_port())
    monkeypatch.setenv("MLFLOW_ENABLE_WORKSPACES", "true")
    with ui.serving(resolve(Mlflow(), outputs), port), open_page(height=1600) as page:
        monkeypatch.delenv("MLFLOW_ENABLE_WORKSPACES")
        assert page.request.post(f"{url}/api/3.0/mlflow/workspaces", data={"name": "team"}).ok
        for workspace, env in (("team", {"MLFLOW_WORKSPACE": "team"}), ("default", {})):
            link = kernrig("sync", f"mlflow.uri={url}", env=env).stdout.partition("Curves: ")[2].split()[0]
            assert link.endswith(f"&workspace={workspace}")
            page.goto("about:blank")
            assert charts(page, link, curves=1)[1]["curves"] == [times(1)]


def test_ui_names_a_port_that_is_taken(kernrig, outputs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in kernrig("ui", "--port", taken.getsockname()[1], code=2).stderr


def test_ui_only_links_to_a_tracking_server(kernrig, server):
    make_run(kernrig.folder / "outputs", all_reduce())
    assert kernrig("ui", f"mlflow.uri={server}", "mlflow.experiment=looking").stdout.startswith(f"Curves: {server}/#/")
    assert Copy(server, "looking").runs() == []
