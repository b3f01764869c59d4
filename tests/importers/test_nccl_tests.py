import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import ConfigError
from runner.importers.files import read_files, read_log
from runner.importers.nccl_tests import convert
from runner.importers.nccl_tests.text_output import read_table
from tests.nccl_logs import SIZES, in_place_us, json_log, out_of_place_us, rates, rounded, text_log

OPS = ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "alltoall", "gather", "scatter", "sendrecv"]
DEBUG = "7box:900:917 [0] NCCL INFO Channel 00/02 : 0 1 2 3"


def read(text, **options):
    return read_log(text, "x.log", **options)


def figures(text, **options):
    return [(one.case, one.status, one.checked, one.metrics) for one in read(text, **options).results]


def huge_row(ranks):
    algbw, busbw = rates("all_reduce", 2**33, ranks, 41234.5)
    return f"{2**33} {2**31} float sum -1" + f" 41234.5 {algbw:.2f} {busbw:.2f} 0" * 2 + "\n"


def prefixed(prefix):
    return lambda text: "".join(prefix.format(n) + line for n, line in enumerate(text.splitlines(keepends=True)))


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_each_op_gives_kernrigs_own_cases(op, old):
    imported = read(text_log(op, ranks=3, old=old), op=op)
    in_place = op in ("all_reduce", "reduce", "broadcast")
    bench = op.replace("alltoall", "all_to_all")
    assert imported.results[2].case == f"{bench}[world_size=3,size=1MiB,dtype=float32]"
    assert f"took the {'in-place' if in_place else 'out-of-place'} columns" in imported.notices[0]
    for asked, result in zip(SIZES, imported.results, strict=True):
        size = rounded(op, asked, 3)[0]
        time_us = (in_place_us if in_place else out_of_place_us)(size)
        algbw, busbw = rates(op, size, 3, time_us)
        expected = {"time_us": time_us, "size_bytes": size, "algbw_gb_s": algbw, "busbw_gb_s": busbw}
        assert result.metrics == pytest.approx(expected, rel=1e-3)
        assert result.axes == {"world_size": 3, "size": asked, "dtype": "float32"}
        assert (result.status, result.checked, result.host, result.device) == ("ok", True, "7box", "cuda:0")
        assert (result.x, result.series_length) == ("size", 4)


def test_reduce_and_root_are_axes_only_where_they_are_not_the_default():
    case = read(text_log("reduce", redop="max", root=2)).results[0].case
    assert case == "reduce[world_size=4,size=1KiB,dtype=float32,reduce=max,root=2]"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", f"\n{DEBUG}\n"),
        lambda text: text.replace("      -1", f"      -1{DEBUG}\n{DEBUG}\n"),
        lambda text: text.replace("      -1", "      -1other:1:2 [0] NCCL INFO Connected all rings\n"),
        lambda text: text.replace("      -1", "      -1NCCL version 2.27.3+cuda12.8\n"),
        lambda text: re.sub(r"(?m) 0$", f" 0{DEBUG}\n", text),
        lambda text: prefixed("[1,0]<stdout>:")(text).replace("      -1", "      -1[1,0]<stdout>:"),
        lambda text: prefixed(" 0: ")(text.replace("      -1", f"      -1{DEBUG}\n")),
        lambda text: prefixed("0: ")(text).replace("      -1", "      -10: "),
        lambda text: prefixed("2026-01-02T03:04:{:02}.5Z ")(text.replace("      -1", f"      -1{DEBUG}\n")),
        prefixed("[pod/launcher-7/main] "),
        prefixed("\x1b[32mnode-1\x1b[0m | "),
        lambda text: re.sub(r"(?m)( 0)$", r"\1  2026-01-02 03:04:05", text).replace("#wrong\n", "#wrong timestamp\n"),
        lambda text: re.sub(" +", "\t", text),
        lambda text: text.rstrip(),
        lambda text: text_log(per_iteration=True),
        lambda text: json_log(),
    ],
)
def test_what_surrounds_the_figures_does_not_change_them(change):
    found, expected = figures(change(text_log())), figures(text_log())
    assert [entry[:3] for entry in found] == [entry[:3] for entry in expected]
    assert [entry[3] for entry in found] == [pytest.approx(entry[3], rel=1e-3) for entry in expected]


def test_swapped_placements_are_followed():
    swapped = text_log().replace("out-of-place                       in-place", "in-place     out-of-place")
    assert read(swapped).results[0].metrics["time_us"] == out_of_place_us(1024)


def test_the_first_layout_has_milliseconds():
    log = """# Using devices
#   Rank  0 uses device  0 [0x04] Tesla K80
#   Rank  1 uses device  1 [0x05] Tesla K80
#                                                 out-of-place                    in-place
#      bytes             N    type      op     time  algbw  busbw      res     time  algbw  busbw      res
    10000000      10000000    char     sum    2.000   5.00   5.00    0e+00    2.500   4.00   4.00    0e+00
"""
    (result,) = read(log, op="all_reduce").results
    assert (result.metrics["time_us"], result.axes["dtype"], result.axes["size"]) == (2500, "int8", 10_000_000)


def test_bare_rows_need_both_flags():
    rows = "".join(line for line in text_log("all_gather", 3).splitlines(True) if not line.startswith("#"))
    with pytest.raises(ConfigError, match="Give --op OP and --world-size N"):
        read(rows)
    assert figures(rows, op="AllGather", world_size=3) == figures(text_log("all_gather", 3))
    with pytest.raises(ConfigError, match="Check --op and --world-size"):
        read(rows, op="all_gather", world_size=4)


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (text_log("all_gather", old=True), {}, "Give --op OP. Its figures fit all_gather or all_to_all"),
        (text_log(old=True), {"op": "reduce_scatter"}, r"x.log:\d+: .* Check --op"),
        (text_log(old=True), {"op": "al_reduce"}, "Did you mean 'all_reduce'"),
        (text_log("broadcast", old=True), {"op": "reduce"}, "has a reduction"),
        (text_log(), {"op": "broadcast"}, "holds all_reduce, not broadcast"),
        (text_log(), {"world_size": 8}, "lists 4 ranks, not 8"),
        (re.sub(r".*Rank  1 .*\n", "", text_log("broadcast")), {}, "Give --world-size N"),
        (huge_row(128), {"op": "all_reduce", "world_size": 64}, "on 128 ranks, not 64"),
        (huge_row(72) + huge_row(144), {"op": "all_reduce", "world_size": 72}, "x.log:2: .* on 144 ranks, not 72"),
        (huge_row(1440), {}, "Give --op OP and --world-size N"),
        (text_log().replace("all_reduce_perf", "hypercube_perf"), {}, "not an op that can be imported"),
        (text_log().replace(" time ", " cputime "), {}, "without -C"),
        (text_log().replace("863.86", "86.386"), {}, "x.log:16: .* but the log has"),
        (text_log().replace("863.86", "863,86"), {}, "x.log:16: time is '863,86'"),
        (text_log().replace("float", "f4e2m1"), {}, "x.log:13: 'f4e2m1' is not a type"),
        ("box: Test NCCL failure common.cu:9 'system error'", {}, "no result rows.* 'system error'"),
        ("", {}, "no result rows"),
        (json_log()[:-40], {}, "not nccl-tests' JSON"),
        (json_log().replace('"time"', '"cpu_time"'), {}, "without -C"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_trusted_is_refused(log, options, message):
    with pytest.raises(ConfigError, match=message):
        read(log, **options)


def test_a_wrong_row_has_no_timing():
    results = read(text_log(wrong={32768: "12"})).results
    assert [result.status for result in results] == ["ok", "wrong", "ok", "ok"]
    assert (results[1].metrics, results[1].reason) == ({}, "nccl-tests found 12 wrong elements")


def test_an_old_footer_fails_the_rows_that_deviate():
    results = read(text_log("all_gather", old=True, wrong={1024: "3e+00"}), op="all_gather").results
    assert [result.status for result in results] == ["wrong", "ok", "ok", "ok"]


def test_rows_without_a_check_are_not_called_checked():
    assert not any(result.checked for result in read(re.sub(r" 0(?=  |\n)(?!.*(Pid|\[))", " N/A", text_log())).results)


def test_a_row_that_breaks_off_is_a_failure_with_its_reason():
    log = text_log()
    cut = log[: log.rindex("-1") + 2] + "7box: Test NCCL failure common.cu:9 'remote error'\n"
    results = read(cut.replace("-17box", "-1\n7box")).results
    assert [result.status for result in results] == ["ok", "ok", "ok", "error"]
    assert "remote error" in results[-1].reason
    assert [result.status for result in read(cut).results] == ["ok", "ok", "ok", "error"]


def test_a_failure_between_two_rows_is_an_error():
    log = text_log()
    *rows, last = read(log[: log.index("# Out of bounds")] + "box: Test NCCL failure common.cu:9 'gone'\n").results
    assert [row.status for row in rows] == ["ok"] * 4
    assert last.status == "error" and "'gone'" in last.reason and "size" not in last.axes


def test_launches_keep_their_own_op_and_ranks_and_repeats_are_rounds():
    results = read(text_log() + text_log("all_gather", ranks=2) + text_log()).results
    found = [(one.bench, one.axes["world_size"], one.round, one.series_length) for one in results[::4]]
    assert found == [("all_reduce", 4, 0, 8), ("all_gather", 2, 0, 4), ("all_reduce", 4, 1, 8)]


def test_a_split_communicator_is_no_plain_case():
    second_group = "".join(f"#  Rank  {n} Group  1 Pid 9 on 7box device {n} [0x00] H100\n" for n in (2, 3))
    first = read(text_log(ranks=2).replace("#\n#   ", second_group + "#   ", 1)).results[0]
    assert (first.axes["world_size"], first.axes["split"]) == (4, 2)
    assert first.metrics == read(text_log(ranks=2)).results[0].metrics


@pytest.mark.parametrize(("op", "ranks"), [("all_reduce", 4), ("all_reduce", 12), ("reduce_scatter", 3)])
def test_the_op_and_the_ranks_need_no_flag_where_the_figures_leave_one_choice(op, ranks):
    rows = "".join(line for line in text_log(op, ranks).splitlines(True) if not line.startswith("#"))
    assert figures(rows) == figures(text_log(op, ranks))
    assert f"fit only {op} on {ranks} ranks" in read(rows).notices[0]


@pytest.mark.parametrize(
    "log",
    [
        text_log().replace(": 21.5", ": 21.5 FAILED"),
        json_log(average_bus_bandwidth={"okay": False}),
        json_log(average_bus_bandwidith={"okay": "false"}),
    ],
    ids=["text", "json", "misspelt"],
)
def test_a_bandwidth_that_the_footer_fails_is_missed(log):
    assert {(one.status, "time_us" in one.metrics) for one in read(log).results} == {("missed", True)}
    assert {one.status for one in read(json_log(average_bus_bandwidth={"okay": "unchecked"})).results} == {"ok"}


@pytest.mark.parametrize("words", [" srun: step created", " at this time root is busy", " error"])
def test_words_that_run_into_the_header_are_no_columns(words):
    for log in (text_log(), text_log("all_gather", old=True)):
        changed = re.sub(r"(?m)(size +count.*)$", lambda line: line[1] + words, log)
        op = "all_gather" if "error" in log else None
        assert changed != log and figures(changed, op=op) == figures(log, op=op)


def test_the_json_environment_is_filtered():
    environment = read(json_log()).environment
    assert environment["variables"] == {"NCCL_ALGO": "Ring", "NCCL_API_KEY": "<redacted>"}
    assert environment["versions"] == {"nccl": "2.28.3"}
    assert "abcdefgh" not in json.dumps(environment)


def _read_or_refuse(data):
    try:
        return read(data).results
    except ConfigError:
        return []


@given(st.text(max_size=300) | st.text('0123456789 .e-#\nfloatsumN/A{}"', max_size=300))
def test_any_input_gives_results_or_our_own_error(data):
    assert all(result.kind == "collective" for result in _read_or_refuse(data))


@settings(max_examples=400)
@given(st.sampled_from([text_log(), text_log("all_gather", 3), json_log()]), st.data())
def test_a_damaged_log_never_gives_a_traceback_or_figures_that_disagree(log, data):
    words = re.split(r"(\s+)", log)
    replacements = st.sampled_from(["", "0", "-1", "\n", "N/A", "nan", "1e99", "9" * 30, "٣", "null", "#", "0.00"])
    for _ in range(data.draw(st.integers(1, 4))):
        words[data.draw(st.integers(0, len(words) - 1))] = data.draw(replacements | st.sampled_from(words))
    for result in _read_or_refuse("".join(words)):
        if metrics := result.metrics:
            assert metrics["algbw_gb_s"] == pytest.approx(metrics["size_bytes"] / metrics["time_us"] / 1e3, rel=0.05)


@given(st.integers(0, len(text_log())))
def test_a_log_that_is_cut_anywhere_keeps_only_true_figures(length):
    whole = {case: metrics for case, _, _, metrics in figures(text_log())}
    assert all(one.metrics in ({}, whole[one.case]) for one in _read_or_refuse(text_log()[:length]))


def test_among_several_logs_a_flag_that_one_contradicts_gets_a_notice(tmp_path):
    logs = {
        "old": text_log("all_gather", 3, old=True),
        "new": text_log("all_reduce", 4),
        "same": text_log("all_gather", 3),
    }
    for name, text in logs.items():
        (tmp_path / name).write_text(text)
    imported = read_files([tmp_path / name for name in logs], "all_gather", 3)
    assert {(one.bench, one.axes["world_size"]) for one in imported.results} == {("all_gather", 3), ("all_reduce", 4)}
    assert [notice for notice in imported.notices if "--" in notice] == [
        f"{tmp_path / 'new'} holds all_reduce, so --op all_gather was not applied to it",
        f"{tmp_path / 'new'} has 4 ranks, so --world-size 3 was not applied to it",
    ]


def test_among_several_logs_a_mistyped_op_is_refused_even_if_none_needs_it(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(text_log())
    with pytest.raises(ConfigError, match="Did you mean 'all_reduce'"):
        read_files([tmp_path / "a", tmp_path / "b"], "al_reduce")


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_bad_log_is_parsed_once(tmp_path, monkeypatch, names):
    parsed = []
    monkeypatch.setattr(convert, "read_table", lambda text, name: parsed.append(name) or read_table(text, name))
    for name in names:
        (tmp_path / name).write_text(text_log("all_gather", old=True))
    with pytest.raises(ConfigError, match="Give --op OP"):
        read_files([tmp_path / name for name in names])
    assert parsed == [str(tmp_path / "a")]


def test_a_row_that_starts_inside_a_debug_line_is_read():
    text = text_log()
    mixed, count = re.subn(r"(?m)^ +32768 .*", lambda row: f"{DEBUG}{row[0]}\nrings", text)
    assert count == 1 and figures(mixed) == figures(text)


def test_a_log_of_very_many_lines_is_refused():
    with pytest.raises(ConfigError, match="more than 2,000,000 lines"):
        read(text_log() + "#\n" * 2_000_000)
