"""`points` from a file, and lists as values."""

import csv
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.config.points import read_points
from runner.errors import ConfigError
from runner.units import parse_value
from tests.planning import jobs, names

ROWS = [{"model": "small", "m": 1, "shape": [2, 3]}, {"model": "large", "m": 4096, "shape": [4]}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'model,m,shape\nsmall,1,"[2, 3]"\nlarge,4096,[4]'),
        (
            "a.csv",
            b"\xef\xbb\xbfShapes, as of May;;\r\n;;\r\nmodel;m;shape\r\nsmall;1;(2, 3)\r\n\r\nlarge;4096;(4,)\r\n",
        ),
        ("a.csv", b"Our shapes, as of May\nmodel, m, shape,\n# one\nsmall, 1, [2, 3],\nlarge, 4096, [4],"),
        ("a.csv", b',model,m,shape\n0,small,1,"[2, 3]"\n1,large,4096,[4]\n'),
        ("a.tsv", "model\tm\tshape\nsmall\t1\t[2,3]\nlarge\t4096\t[4]\n".encode("utf-16")),
        ("a.json", b'[{"model": "small", "m": 1, "shape": [2, 3]},\n{"model": "large", "m": 4096, "shape": [4]}]'),
        ("a.jsonl", b'{"model": "small", "m": 1, "shape": [2, 3]}\n\n{"m": 4096, "model": "large", "shape": [4]}\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_points(tmp_path / name)[0] == ROWS


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("# GEMM sizes\nn\n1\n2", [{"n": 1}, {"n": 2}]),
        ("# Shapes\nn\n1\n2", [{"n": 1}, {"n": 2}]),
        ("# sizes, from May\nm,n\n1,2", [{"m": 1, "n": 2}]),
        ("# as of May\n# m,n\n1.000000e+00 2.500000e-01", [{"m": 1, "n": 0.25}]),
        ("sep=;\nm;p\n1;1.125\n2;0.5", [{"m": 1, "p": 1.125}, {"m": 2, "p": 0.5}]),
        ("a,b\nx,y\n70B,z", [{"a": "x", "b": "y"}, {"a": "70B", "b": "z"}]),
        ('layer,size (bytes)\n"#1",2', [{"layer": "#1", "size_bytes": 2}]),
        ("Unnamed: 0.1,Unnamed: 0,m\n0,0,5", [{"m": 5}]),
        ("model\nLlama 2\nQwen 3", [{"model": "Llama 2"}, {"model": "Qwen 3"}]),
        ("  m     dims\n128   [2, 3] \n", [{"m": 128, "dims": [2, 3]}]),
        ("Ops\n\nop,mode\nsum,fast", [{"op": "sum", "mode": "fast"}]),
        ("Sizes\nop,size\nsum,1KiB", [{"op": "sum", "size": "1KiB"}]),
        ("op\nsum\nmax", [{"op": "sum"}, {"op": "max"}]),
        ("| m | n |\n|---|--:|\n| 1 | 2 |", [{"m": 1, "n": 2}]),
        ("op dt\n--- ---\na b", [{"op": "a", "dt": "b"}]),
        ("op\n==\n--\nx", [{"op": "=="}, {"op": "--"}, {"op": "x"}]),
        ("m,n\n1,2\n\ufeffm,n\n3,4", [{"m": 1, "n": 2}, {"m": 3, "n": 4}]),
        ("# m\tn\n1 2", [{"m": 1, "n": 2}]),
        ("p\n1.125\n2.375", [{"p": 1.125}, {"p": 2.375}]),
        ("batch size;p\n1;0,5", [{"batch_size": 1, "p": 0.5}]),
    ],
)
def test_the_header_is_told_from_a_title(tmp_path, content, rows):
    (tmp_path / "a.csv").write_text(content)
    assert read_points(tmp_path / "a.csv")[0] == rows


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        ("m,n\n1,2\n# 3,4", "line 3"),
        ("Shapes\nm,n\n1,2\nm,n\n3,4", "line 1, 4"),
        ("m,n\n1,2\n3,4\nSumme,6", "line 4 is taken for a row, though m has 'Summe'"),
        ('"m","n"\n1,2\n3,4\n"Summe",6', "line 4 is taken for a row"),
        (",m\n128,1\n256,2", "column 1, which has no name"),
        ("m\n" + "1\n" * 50, "49 rows in all repeat"),
    ],
)
def test_what_could_be_a_row_is_not_left_out_in_silence(kernrig, content, notice):
    kernrig.write("rows.csv", content)
    (job,) = jobs(kernrig.write("a.yaml", "{kind: python, call: time.time, points: rows.csv}"))
    assert notice in job.notices[-1] and len(job.notices) < 12


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m\tn\n1.024\t2\n512\t4", "could be 1024 or a fraction"),
        ("m\n1.024\n512", "could be 1024 or a fraction"),
        ("# m n k\n# sweep of shapes\n1 2 3", ":1: this line or the next could be the header"),
        ('"m" "n"\n"1" 2 3', "without the names of its rows"),
        ("m\n1\nErr:502", "a spreadsheet's error"),
    ],
)
def test_what_another_locale_or_tool_could_mean_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ConfigError, match=message):
        read_points(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ('m,v\n1,"3.9"\n2,"3.10"', ["3.9", "3.10"]),
        ('"m";"v"\n1;"007"', ["007"]),
        ('"","v","m"\n"1","128",1', [128]),
        ('"m","v"\n"1","1.0"\n"2","0.50"', [1, 0.5]),
        ('m,v\n"3.10",3.10', [3.1]),
        ('m,v\n1,"yes"\n2,"no"', ["yes", "no"]),
        ("m,v\n1,no\n2,se", ["no", "se"]),
    ],
)
def test_quotes_count_as_in_yaml_unless_every_cell_has_them(tmp_path, content, values):
    (tmp_path / "a.csv").write_text(content)
    assert [row["v"].value for row in cases(read_points(tmp_path / "a.csv")[0])] == values


def with_csv(**options):
    def write(frame, path):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, **options).writerows([list(frame), *frame.to_numpy().tolist()])

    return write


def with_numpy(delimiter=" ", **options):
    def write(frame, path):
        is_numeric = all(not isinstance(value, str) for value in frame.to_numpy().flat)
        values, form = (frame.to_numpy(float), "%.18e") if is_numeric else (frame.to_numpy(), "%s")
        np.savetxt(path, values, form, delimiter, header=delimiter.join(frame), encoding="utf-8", **options)

    return write


def saved_twice(frame, path):
    frame.to_csv(path)
    pd.read_csv(path, dtype=str, keep_default_na=False).to_csv(path)


WRITERS = {
    "excel.csv": with_csv(),
    "unix.csv": with_csv(dialect="unix"),
    "tabs.tsv": with_csv(dialect="excel-tab"),
    "semicolons.csv": with_csv(delimiter=";"),
    "spaces.txt": with_csv(delimiter=" "),
    "pandas.csv": lambda frame, path: frame.to_csv(path),
    "twice.csv": saved_twice,
    "packed.csv.gz": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-8-sig"),
    "wide.tsv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "german.csv": lambda frame, path: frame.infer_objects().to_csv(path, sep=";", decimal=","),
    "columns.json": lambda frame, path: frame.to_json(path),
    "records.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "numpy.txt": with_numpy(),
    "numpy.csv": with_numpy(","),
    "numpy-plain.csv": with_numpy(",", comments=""),
}
WHOLE = st.integers(-5, 2**40)
FRACTIONS = st.integers(0, 9999).map(lambda number: float(f"{number}.25"))
WORDS = st.sampled_from(["llama", "qwen", "70B", "1KiB", "größe", "gpt-2"])
AWKWARD = st.sampled_from(["#1", "#a", "# a", "a,b", "a;b", "a b", 'a"b', "Total", "m", "x", "n/a", 4.096, 0.125, 7])


@st.composite
def tables(draw, *columns):
    headings = draw(st.lists(st.sampled_from(["m", "n", "model", "K_2", "höhe"]), min_size=1, max_size=4, unique=True))
    length = draw(st.integers(1, 5))
    values = {
        name: draw(st.lists(draw(st.sampled_from(columns)), min_size=length, max_size=length)) for name in headings
    }
    return pd.DataFrame(values, dtype=object)


def cases(rows):
    return [{name: parse_value(value) for name, value in row.items()} for row in rows]


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=30)
@given(data=st.data())
def test_an_ordinary_table_gives_the_same_cases_in_every_dialect(tmp_path, name, data):
    # Where savetxt's header has its #, a row of words could be the header too.
    frame = data.draw(tables(WHOLE, FRACTIONS, *([] if name in ("numpy.txt", "numpy.csv") else [WORDS])))
    WRITERS[name](frame, tmp_path / name)
    rows, notices = read_points(tmp_path / name)
    assert (cases(rows), notices) == (cases(frame.to_dict("records")), [])


@pytest.mark.parametrize("name", [name for name in WRITERS if "numpy" not in name])  # savetxt quotes nothing
@settings(max_examples=30)
@given(frame=tables(WHOLE, WORDS, AWKWARD, WHOLE | WORDS | AWKWARD))
def test_an_awkward_table_is_read_right_or_the_user_is_told(tmp_path, name, frame):
    WRITERS[name](frame, tmp_path / name)
    try:
        rows, notices = read_points(tmp_path / name)
    except ConfigError as refusal:
        assert re.search(rf"{name}(:\d+: | has no rows)", str(refusal))
        return
    values, expected = (
        [{name: value.value for name, value in row.items()} for row in cases(table)]
        for table in (rows, frame.to_dict("records"))
    )
    assert values == expected or (notices and all(row in expected for row in values))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "m,n\n1,2\n\n3\n4,5", "a.csv:4: this line has no value for n"),
        ("a.csv", "m,n\n1,024,2\n2,048,2", "a.csv:2: this line has 3 values"),
        ("a.csv", "m,n\n,2", "a.csv:2: m is empty"),
        ("a.csv", "m,m\n1,2", "a.csv:1: two columns are named m"),
        ("a.csv", "1,2\n3,4", "a.csv:1: there is no header"),
        ("a.txt", "1.280000000000000000e+02 2.0e+00", "give numpy.savetxt a `header`"),
        ("a.csv", "# model,dtype\nllama,half\nqwen,half", "a.csv:1: this line or the next could be the header"),
        ("a.csv", "a,b\nx,y,z\nu,v,w", "a.csv:2: this line has 3 values, but the header on line 1 has 2"),
        ("a.txt", "m n\na,b x\n0 a,1", "a.txt:1: spaces or ',' could separate the columns"),
        ("a.csv", "Shapes\nn\n1\n2", "a.csv:2: 'n' could be a row or a header"),
        ("a.csv", "m,n\nrows,bytes\n1,2", "a.csv:2: 'rows,bytes' could be a row or a header"),
        ("a.csv", "layer,m\n#1,128\nb,256", "a.csv:2: '#1,128' could be a row or a comment"),
        ("a.csv", "model,m\na,1\nb,2\nTotal,3", "a.csv:4: 'Total' could be a case or a sum"),
        ("a.csv", "m;n\n128;4.096", "a.csv:2: n: '4.096' could be 4096 or a fraction. Write 4096, or 4.0960"),
        ("a.tsv", "m\tp\n1\t0,5", "a.tsv:2: p: '0,5' could be a fraction or a list. Write 0.5, or [0,5]"),
        ("a.csv", "m;n\n1;1.234,5", "a.csv:2: n: '1.234,5' is not one plain number"),
        ("a.csv", "m,n\n1,12\xa0288", "is not one plain number"),
        ("a.csv", "m,n\n1,０．５", "is not one plain number"),
        ("a.csv", "m,n\n1,2\n3,NaN", "a.csv:3: n: 'NaN' stands for a missing number"),
        ("a.csv", ",n\nllama,2", "a.csv:2: column 1 has the value 'llama', but no name"),
        ("a.csv", 'a,n\n"x,1\ny,2', "a.csv:2: a quote is not closed"),
        ("a.json", '{"m": [1, 2], "n": [3, 4]}', "could be columns, or one row's values"),
        ("a.json", '{"small": {"m": 1}, "large": {"m": 2}}', "could be rows or columns"),
        ("a.json", '[{"m": 1, "m": 2}]', "the same key twice"),
        ("a.csv", 'm,n\n"1,024",2', "a.csv:2: m: '1,024' could be 1024 or a fraction"),
        ("a.csv", "m,dtype\n1,fp17", "a.csv:2: dtype: 'fp17' is not a dtype"),
        ("a.csv", "m,n\n", "has no rows"),
        ("a.csv", "m,causal\n1,yes\n2,no", "a.csv:3: causal: 'no' could be false, or text"),
        ("a.csv", '"m","causal"\n"1","true"\n"2","No"', "a.csv:3: causal: 'No' could be false, or text"),
        ("a.csv", "m;causal\n1;FALSCH\n2;WAHR", "a.csv:2: causal: 'FALSCH' could be false, or text"),
        ("a.csv", 'm,dims\n1,"[8, 1,024]"', "a.csv:2: dims: '[8, 1,024]' has a number that starts with 0"),
        ("a.jsonl", '{"m": 1}\n{"n": 1}', "a.jsonl:2: every row needs the same names: m"),
        ("a.jsonl", '{"m": 1}\n{"m": 1,}', "a.jsonl:2: this is not JSON"),
        ("a.json", "[\n[1, 2]]", "a.json:2: expected a row"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError) as refusal:
        read_points(tmp_path / name)
    assert message in str(refusal.value)


def test_a_list_is_one_value_in_a_file_and_on_the_command_line(kernrig):
    on_axis = kernrig.write("a.yaml", "{kind: python, call: torch.ones, axes: {dims: [[1, 2], [1K]]}, args: [dims]}")
    assert names(on_axis) == ["a[dims=[1,2]]", "a[dims=[1K]]"]
    assert names(on_axis, "dims=[3,4]") == ["a[dims=[3,4]]"]
    kernrig.write("in/rows.csv", "dims\n[1,2]\n[3]\n")
    in_rows = kernrig.write("in/a.yaml", "{kind: python, call: torch.ones, points: rows.csv, args: [dims]}")
    assert names(in_rows, "dims=[1,2]") == ["a[dims=[1,2]]"]


def test_a_list_reaches_shapes_results_and_every_export(measure, kernrig, capsys):
    text = "{kind: python, call: torch.numel, points: [{dims: [2, 3]}], tensors: {x: {shape: [5, dims]}}, args: [x], "
    finished = measure(kernrig.write("a.yaml", text + "check: {expect: {result: 30}}}"))
    assert kernrig.results()[0]["axes"] == {"dims": [2, 3]}
    for name in ("table", "md", "csv", "html", "nvbench"):
        capsys.readouterr()
        runner.run("report", finished, "--format", name)
        assert "2,3" in capsys.readouterr().out.replace(", ", ",")


def test_a_spreadsheets_error_is_no_comment(measure, kernrig):
    kernrig.write("rows.csv", "a,b\n#DIV/0!,1\n2,3")
    with pytest.raises(ConfigError, match=r"rows\.csv:2: #DIV/0! is a spreadsheet's error"):
        measure(kernrig.write("b.yaml", "kind: python\ncall: max\nargs: [a, b]\npoints: rows.csv"))
