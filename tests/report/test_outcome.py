"""What a page opens with: why its command failed, and what it compared."""

import re
from html import unescape
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

import runner
from runner import api
from runner.report.formats import render
from runner.report.outcome import failures_of
from runner.report.overview import list_suspects
from runner.results.folder import open_runs
from runner.results.records import RankResult, Suspect
from runner.results.verdicts import Bisection, Cause, Verdict, as_json
from runner.results.writer import note_failure
from runner.runs.finished import Listener, write_stopped_report
from tests.conftest import QUICK
from tests.folders import all_reduce, make_run, make_sweep, result

SAME = Verdict("kernel", "cpu", "same", 1.0, 0.99, 1.01)
SKIPPED = result("other", status="skipped", reason="no GPU")
TWO = """
bench:
  here: {kind: python, call: time.time}
  away: {kind: python, call: time.time, device: cuda}
"""


def complaints(page):
    return [unescape(text) for text in re.findall(r'<p class="answer bad">(.*?)</p>', page)]


def top(page):
    return unescape(re.sub("<.*?>", " ", page[page.index("<header>") : page.index("</header>")]))


def paired(folder, verdicts, old=(), new=()):
    runs = make_sweep(folder, [({"side": "A"}, [result(), *old]), ({"side": "B"}, [result(), *new])], paired=True)
    (runs[0].path.parent / "verdicts.json").write_text(as_json(verdicts))
    return open_runs(runs[0].path.parent)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], []),
        (["fail_on=skipped"], ["Failed: 1 case is skipped, and fail_on has skipped."]),
        (["bench=away"], ["Failed: nothing was measured."]),
        (["bench.here.call=time.sleep"], ["Failed: 1 case failed."]),
    ],
)
def test_the_page_opens_as_the_command_exits(measure, kernrig, words, expected):
    finished = measure(kernrig.write("two.yaml", TWO), *words, code=int(bool(expected)))
    assert complaints((finished.path / "report.html").read_text()) == expected
    assert all(f"**{line}**" in render(finished.runs, "md").replace("\\", "") for line in expected)


def test_an_interrupted_run_has_a_page_until_it_is_resumed(measure, kernrig):
    class Impatient(Listener):
        def measured(self, result, is_one_of_many=False):
            raise KeyboardInterrupt

    path = kernrig.write("a.yaml", "{kind: python, call: math.sqrt, args: [n], axes: {n: [1, 2]}}")
    with pytest.raises(KeyboardInterrupt):
        api.run(api.Request(path, list(QUICK)), Impatient())
    page = kernrig.folder / "outputs/latest/report.html"
    assert complaints(page.read_text()) == ["Interrupted, so cases may be missing."]
    assert "1 case: 1 ok" in page.read_text()
    assert runner.run("resume").exit_code == 0 and complaints(page.read_text()) == []


def test_what_only_a_sweep_knows_is_on_its_page_and_not_on_a_jobs(tmp_path):
    folder = make_sweep(tmp_path, [({"n": n}, [result()]) for n in (1, 2)])[0].path.parent
    write_stopped_report(folder)
    assert complaints((folder / "report.html").read_text()) == ["Interrupted, so jobs may be missing."]
    assert complaints((folder / "0/report.html").read_text()) == []
    note_failure(folder, None)
    assert failures_of(open_runs(folder)) == []


def test_a_suspect_fails_the_page_and_junit_only_under_fail_on(tmp_path):
    for gates in ([], ["suspect"]):
        run = make_run(tmp_path, [result()], suspects=[Suspect(host="b", reason="slow")], config={"fail_on": gates})
        assert len(complaints(render([run], "html"))) == len(gates)
        assert ElementTree.fromstring(render([run], "junit")).get("failures") == str(len(gates))


def test_a_failure_of_side_a_fails_the_page_of_either_side(tmp_path):
    runs = paired(tmp_path, [SAME, Verdict("other", "cpu", "new")], old=[result("other", status="error")])
    for shown in (runs, runs[:1], runs[1:]):
        assert complaints(render(shown, "html")) == ["Failed: 1 case failed on side A."]
    assert "Failed: 1 case failed on side A." in render(runs, "md")


@pytest.mark.parametrize(
    ("time_us", "words", "expected"),
    [
        (10, [], []),
        (100, [], ["Failed: 1 case is slower."]),
        (10, ["fail_on=skipped"], ["Failed: the new run skipped a case, and fail_on has skipped."]),
        (10, ["fail_on=inconclusive"], ["Failed: 1 case is inconclusive, and fail_on has inconclusive."]),
    ],
)
def test_the_page_of_compare_has_its_outcome_its_sides_and_their_differences(tmp_path, time_us, words, expected):
    old = make_run(tmp_path, [result(), result("mended", status="error")], environment={"versions": {"torch": "1"}})
    new = make_run(
        tmp_path, [result(time_us=time_us), result("mended"), SKIPPED], environment={"versions": {"torch": "2"}}
    )
    finished = runner.run("compare", old.path, new.path, *words, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (finished.exit_code, complaints(page)) == (len(expected), expected)
    assert re.search(rf"old .*run 1, {old.id}\s+new .*run 2, {new.id}", top(page)) and "torch: 1 -> 2" in top(page)


def test_the_page_of_ab_says_what_was_compared(measure, kernrig):
    kernrig.write("a.yaml", "{kind: python, call: time.sleep, args: [0]}")
    words = ["ab", "env.MODE=old", "env.MODE=new", "a.yaml", *QUICK, "--max-rounds=2"]
    finished = runner.run(*words)
    page = (finished.path / "report.html").read_text()
    assert "ab env.MODE=old env.MODE=new a.yaml" in top(page) and "env.MODE: old -> new" in top(page)
    assert len(complaints(page)) == finished.exit_code


@pytest.mark.parametrize("commit", ["c" * 40, None])
def test_the_page_of_bisect_has_its_answer_and_no_winners(tmp_path, commit):
    results = [result(axes={"variant": name}, time_us=time, baseline="a") for name, time in (("a", 1), ("b", 9))]
    jobs = [({"step": 0, "side": "A"}, results), ({"step": 0, "side": "B"}, [result("broken", status="error")])]
    folder = make_sweep(tmp_path, jobs, paired=True)[0].path.parent
    verdict = Verdict("kernel", "cpu", "slower", why=(Cause("aten::copy_", "op", 0, 9, 1.0, 0, 1),), stands_out=True)
    answer = Bisection(commit, "kernel", 78.0, 70.0, 80.0, ["c" * 40], "the reason", verdict if commit else None)
    (folder / "bisection.json").write_text(answer.as_json())
    page = render(open_runs(folder), "html")
    assert complaints(page) == ([] if commit else ["Failed: no commit is named."])
    expected = ["slow commit is cccccccccccc", "78 times slower", "aten::copy_"] if commit else ["It is one of: ccc"]
    assert all(text in top(page) for text in ["the reason", *expected]) and "Winners" not in page


def test_each_side_has_its_own_mean_speed_up(tmp_path):
    def variants(time_us):
        pairing = {"baseline": "a", "baseline_case": "k[variant=a]"}
        return [result("k", {"variant": name}, time, **pairing) for name, time in (("a", 8), ("b", time_us))]

    text = render(paired(tmp_path, [Verdict("kernel", "cpu", "same")], variants(4), variants(2)), "table")
    assert "k (side A): b is 2.00x" in text and "k (side B): b is 4.00x" in text


def test_long_remarks_on_a_verdict_keep_their_end(tmp_path):
    verdict = Verdict("kernel", "cpu", "inconclusive", 0.5, reason="a warning; " * 50 + "so it is not called faster")
    assert "so it is not called faster" in render(paired(tmp_path, [verdict]), "md")


def test_links_lead_to_the_logs_from_a_page_written_elsewhere(tmp_path, monkeypatch):
    names = [f"logs/broken.rank{rank}.log" for rank in (0, 1)]
    run = make_run(tmp_path / "before/outputs", [result(status="crashed", files=names)])
    (run.path / names[1]).write_text("the log")
    monkeypatch.chdir(tmp_path / "before")
    runner.run("report", "-o", "public/page.html")
    (tmp_path / "before").rename(tmp_path / "after")  # as when CI's artifacts are downloaded
    (href,) = re.findall(r'<a href="([^#"]*)"', (tmp_path / "after/public/page.html").read_text())
    assert (tmp_path / "after/public" / unquote(href)).read_text() == "the log"


def on(host, device="cpu", **fields):
    return result(host=host, device=device, ranks=[RankResult(rank=0, host=host, device=device)], **fields)


@pytest.mark.parametrize(
    ("results", "heading"),
    [
        ([on("a"), on("b")], "No suspects."),
        ([on("a")], "No suspects, but nothing had a peer"),
        (all_reduce(), "No suspects, but nothing had a peer"),
        ([on("a"), on("b", status="skipped")], "No suspects, but nothing had a peer"),
        ([on("a"), on("b"), on("b", "cuda:0")], "No suspects, but b cuda:0 had no peer"),
    ],
)
def test_no_suspects_says_what_had_no_peer(tmp_path, results, heading):
    environment = {"devices": [{"host": "b", "device": "cuda:0", "name": "Some GPU"}]}
    run = make_run(tmp_path, results, config={"fail_on": ["suspect"]}, environment=environment)
    assert list_suspects([run]).heading.startswith(heading)


@pytest.mark.parametrize("name", ["html", "md", "table"])
def test_a_slowdown_and_a_warning_are_told_in_words(tmp_path, name):
    warned = {"warnings": ["the text"], "warning_codes": ["crowded_threads"]}
    results = [
        result(axes={"variant": "a"}, time_us=10, baseline="a", **warned),
        result(axes={"variant": "b"}, time_us=780, baseline="a", **warned),
    ]
    text = " ".join(render([make_run(tmp_path, results)], name).split())
    assert "b is 78 times slower than a" in text and "warns of" in text and "crowded_" not in text.replace("\\", "")
    assert ("0.0128x" in text) == (name == "table")


def test_junit_has_the_time_of_each_test_and_of_all(tmp_path):
    run = make_run(tmp_path, [result(elapsed_s=1.5), result(round=1, elapsed_s=1), result("other", elapsed_s=0.25)])
    compared = paired(tmp_path, [Verdict("other", "cpu", "same", 1.0)], *[[result("other", elapsed_s=2)]] * 2)
    for runs, times in (([run], ["2.750", "2.750", "2.500", "0.250"]), (compared, ["4.000"] * 3)):
        root = ElementTree.fromstring(render(runs, "junit"))
        assert [node.get("time") for node in root.iter() if node.tag.startswith("test")] == times
