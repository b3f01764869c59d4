"""`points` from a file, and lists as values."""

import pytest

import runner
from runner.config.points import read_points
from runner.errors import ConfigError
from tests.planning import names

ROWS = [{"model": "small", "m": 1, "shape": [2, 3]}, {"model": "large", "m": 4096, "shape": [4]}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'model,m,shape\nsmall,1,"[2, 3]"\nlarge,4096,[4]'),
        (
            "a.csv",
            b"\xef\xbb\xbfShapes, as of May;;\r\n;;\r\nmodel;m;shape\r\nsmall;1;(2, 3)\r\n\r\nlarge;4096;(4,)\r\n",
        ),
        ("a.csv", b"Our shapes,measured in May,by hand\nmodel, m, shape,\n# one\nsmall, 1, [2, 3],\nlarge, 4096, [4],"),
        ("a.csv", b',model,m,shape\n0,small,1,"[2, 3]"\n1,large,4096,[4]\n'),
        ("a.tsv", "model\tm\tshape\nsmall\t1\t[2,3]\nlarge\t4096\t[4]\n".encode("utf-16")),
        ("a.json", b'[{"model": "small", "m": 1, "shape": [2, 3]},\n{"model": "large", "m": 4096, "shape": [4]}]'),
        ("a.jsonl", b'{"model": "small", "m": 1, "shape": [2, 3]}\n\n{"m": 4096, "model": "large", "shape": [4]}\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_points(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("GEMM sizes\nn\n1\n2", [{"n": 1}, {"n": 2}]),
        ("Shapes\nn\n1\n2", [{"n": 1}, {"n": 2}]),
        ("op\nsum\nmax", [{"op": "sum"}, {"op": "max"}]),
        ("batch size;p\n1;0,5", [{"batch_size": 1, "p": 0.5}]),
    ],
)
def test_the_header_is_told_from_a_title(tmp_path, content, rows):
    (tmp_path / "a.csv").write_text(content)
    assert read_points(tmp_path / "a.csv") == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "m,n\n1,2\n\n3\n4,5", "a.csv:4: this line has no value for n"),
        ("a.csv", "m,n\n1,024,2\n2,048,2", "a.csv:2: this line has 3 values"),
        ("a.csv", "m,n\n,2", "a.csv:2: m is empty"),
        ("a.csv", "m,m\n1,2", "a.csv:1: two columns are named m"),
        ("a.csv", "1,2\n3,4", "a.csv:1: there is no header"),
        ("a.csv", 'm,n\n"1,024",2', "a.csv:2: m: '1,024' could be one number or a list"),
        ("a.csv", "m,dtype\n1,fp17", "a.csv:2: dtype: 'fp17' is not a dtype"),
        ("a.csv", "m,n\n", "has no rows"),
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
