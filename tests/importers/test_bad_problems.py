"""What `import` does with problems that are wrong, odd or unsupported. None may write or read where it should not."""

import ast
import json
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from runner import api
from runner.errors import ConfigError
from runner.plan.shapes import derive_names
from runner.textfiles import printable
from tests.planning import plan
from tests.support.problems import definition, solution, tensor, workload, write_data_set, write_problem

QUICK = settings(max_examples=20, deadline=None, derandomize=True, phases=[Phase.explicit, Phase.generate])


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusal(folder, *names):
    """The message with which a folder is refused, which must leave all as it was."""
    before = tree(folder.parent)
    with pytest.raises(ConfigError) as caught:
        api.import_problems(folder, folder.parent / "out/p.yaml", names)
    assert tree(folder.parent) == before
    return str(caught.value)


def line_named(message):
    path, number = re.search(r"(/\S+\.jsonl?):(\d+): ", message).groups()
    return Path(path).read_text().split("\n")[int(number) - 1]


def saved(path, key="w"):
    return workload(5, {"w": {"type": "safetensors", "path": path, "tensor_key": key}})


AXES = definition()["axes"]


@pytest.mark.parametrize(
    ("part", "in_line", "problem"),
    [
        (definition(colour=1), "colour", "the field 'colour' is not supported"),
        (definition(outputs={"y": tensor("rows", dtype="uint4")}), "uint4", "'uint4' is not supported"),
        (definition(outputs={"y": tensor("rows", dtype="float4_e2m1")}), "float4", "float4_e2m1 is not supported"),
        (definition(outputs={"y": tensor("rows", "colls")}), "colls", "is no axis. Did you mean 'cols'"),
        (definition(outputs={"w": tensor("rows")}), '"w"', "under `inputs` too"),
        (definition(axes=AXES | {"n": {"type": "const"}}), '"n"', "needs `value`"),
        (definition(axes=AXES | {"n": {"type": "expr", "expression": "n + 1"}}), "n + 1", "goes in a cycle"),
        (definition(axes=AXES | {"n": {"type": "expr", "expression": "rows.x()"}}), "rows.x", "more than arithmetic"),
        (definition(axes=AXES | {"n": {"type": "expr", "expression": "rows / 3"}}), "id-4", "not a whole number"),
        (definition(constraints=["rows > cols"]), "id-4", "break the constraint rows > cols"),
        (definition(reference="\ndef run(:"), "def run(:", "not Python: invalid syntax (<unknown>, line 2)"),
        (definition(reference="def run(w, x, shift): pass"), "inputs", "the order of run(w, x, shift)"),
        (definition(custom_inputs_entrypoint="x()#"), "x()#", "defines no function 'x()#'"),
        (workload(5, tolerance={"ulps": 2}), "id-5", "tolerance.ulps: the field 'ulps' is not supported"),
        (workload(5, tolerance={"max_atol": -1}), "id-5", "tolerance.max_atol: "),
        (workload(5, {"x": {"type": "zipf"}}), "id-5", "'zipf' is not supported"),
        (workload(5, {"x": {"type": "custom"}}), "id-5", "no custom_inputs_entrypoint"),
        (workload(5, {"z": {"type": "random"}}), "id-5", "inputs.z: the definition has no such input"),
        (workload(5, {"shift": {"type": "scalar", "value": "${x}"}}), "id-5", "expected a finite number"),
        (workload(5, axes={}), "id-5", "the axis 'rows' needs a value"),
        (workload(5, axes={"rows": 1, "cols": 2}), "id-5", "the definition makes this 50, not 2"),
        (saved("none.safetensors"), "id-5", "there is no file 'none.safetensors'"),
        (saved("a.safetensors", "short"), "id-5", "float32 of the shape [3], but the definition asks for float32"),
        (saved("a.safetensors", "half"), "id-5", "has float16 of"),
        (saved("a.safetensors", "other"), "id-5", "has no tensor 'other'"),
        (saved("lfs.safetensors"), "id-5", "git lfs pull"),
        (saved("../p/a.safetensors"), "id-5", "inside its folder"),
        (solution(compile_options={"cflags": ["-Da\n"]}), "-Da", "has a control character"),
        (solution(entry_point="main.py:run"), "entry_point", "expected FILE::FUNCTION"),
        (solution(entry_point="mian.py::run"), "entry_point", "not among the sources"),
        (solution(languages=["triton", "cuda_cpp"]), "languages", "do not mix"),
        (solution(files={"main.py": "1", "Main.py": "2"}), "Main.py", "would take the place of 'main.py'"),
        (solution(files={"main.py": "1", "main.py/a": "2"}), "main.py/a", "would take the place of"),
        (solution() | {"sources": [{"path": "main.py"}]}, "path", "there is no `content`, and no file"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, part, in_line, problem):
    workloads = [workload(), *([part] if "uuid" in part else [])]
    folder = write_problem(tmp_path / "p", "outputs" in part and part, workloads, [part] if "spec" in part else [])
    save_file({"short": torch.ones(3), "half": torch.ones(50).half()}, folder / "a.safetensors")
    (folder / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    message = refusal(folder)
    assert problem in message and in_line in line_named(message)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{\n"name": "a",\n"axes" {}}', "json:3: this is not JSON"),
        ('{"name": "a",\n"axes": {"n": 1,\n"n": 2}}', "json:3: the key 'n' stands twice"),
        ("\n[]", "json:2: expected a JSON object"),
        ("{}\n{}", "json:2: the file must hold one object"),
        ("", "json:1: the file is empty"),
        ('{"a": ' * 30, "nests more than 24"),
    ],
)
def test_broken_json(tmp_path, text, problem):
    (write_problem(tmp_path / "p") / "definition.json").write_text(text)
    assert problem in refusal(tmp_path / "p")


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"language": "mojo"}, "'mojo'"),
        ({"language": "cuda"}, "'tvm-ffi', which is the default"),
        ({"language": "cuda", "binding": "torch", "compile_options": {"ld_flags": ["-static"]}}, "'-static'"),
        ({"language": "cuda", "binding": "torch", "build_commands": ["make"]}, "'build_commands'"),
    ],
)
def test_an_unsupported_solution_is_left_out_by_name(kernrig, spec, named):
    write_data_set(kernrig.folder / "p", solutions=[solution("odd", files={"k.cu": "//"}, **spec), solution()])
    done = kernrig("import", "p", "-o", "p.yaml")
    assert done.stdout == "affine: 1 workload, mine\n"
    for text in (done.stderr, (kernrig.folder / "p.yaml").read_text()):
        assert re.search(rf"left out the solution 'odd': \S+00.json:\d+: .*{named}.* is not supported", text)


@pytest.mark.parametrize("there", ["p.yaml", "p_files"])
def test_nothing_is_overwritten_or_written_through_a_link(tmp_path, there):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / there).symlink_to(tmp_path / "elsewhere")
    assert f"{there} is there already" in refusal(write_problem(tmp_path / "p"))


def test_a_config_that_would_be_refused_is_taken_back(tmp_path):
    folder = tmp_path / "p"
    flags = {"cuda_cflags": ["-DX"] * 11_000}
    write_problem(folder, solutions=[solution(files={"k.cu": "//"}, languages=["cuda_cpp"], compile_options=flags)])
    assert "the config would be refused" in refusal(folder)


@pytest.mark.parametrize("linked", ["definitions", "definitions/ops", "solutions/affine/00.json", "blob", "source"])
def test_a_link_leads_to_no_file_outside_the_data_set(tmp_path, linked):
    beside = solution(files={"main.py": ""})
    folder = write_data_set(tmp_path / "p", workloads=[saved("blob/a.safetensors")], solutions=[beside])
    (folder / "blob").mkdir()
    save_file({"w": torch.ones(50)}, folder / "blob/a.safetensors")
    (folder / "solutions/affine/main.py").write_text("run = print")
    api.import_problems(folder, tmp_path / "sound.yaml")
    path = folder / linked.replace("source", "solutions/affine/main.py")
    path.symlink_to(path.rename(tmp_path / "outside"))
    assert "symbolic link" in refusal(folder)


def test_saved_tensors_are_also_looked_for_where_the_variable_says(tmp_path, monkeypatch):
    folder = write_problem(tmp_path / "p", workloads=[saved("data/set/blob/a.safetensors")])
    (tmp_path / "blob").mkdir()
    save_file({"w": torch.ones(50)}, tmp_path / "blob/a.safetensors")
    monkeypatch.delenv("FLASHINFER_TRACE_DIR", raising=False)
    assert "Set FLASHINFER_TRACE_DIR" in refusal(folder)
    monkeypatch.setenv("FLASHINFER_TRACE_DIR", str(tmp_path))
    copy = api.import_problems(folder, tmp_path / "p.yaml").folder / "data/0.safetensors"
    assert copy.read_bytes() == (tmp_path / "blob/a.safetensors").read_bytes()


def test_importing_runs_no_code(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef run(x, w, shift): pass"
    constraint = f"x.tofile({str(tmp_path / 'ran')!r})"
    folder = write_problem(
        tmp_path / "p", definition(reference=code, constraints=[constraint]), None, [solution("a", code)]
    )
    imported = api.import_problems(folder, tmp_path / "p.yaml")
    assert "constraints[0]: this is not checked" in imported.notices[0]
    assert not (tmp_path / "ran").exists() and "tofile" not in (imported.folder / "problem.py").read_text()


PIECES = ["${oc.env:HOME}", "\\${", "\n", "\r", "\x85", "\u2028", "'", '"', '"""', "#", ": ", "- ", "*", "&a", "{", "]",
          "../", "/", "~", "???", "null", "true", "no", "007", "1e3", "code", "reference", "variant", "seed", "device",
          "dtype", "x_dtype", "float", "class", "atol", "torch", "inputs", "workload", "é", "ﬁ", "a", "A", " ",
          "? "]  # fmt: skip
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join)
NUMBERS = st.floats(-3.4e38, 3.4e38) | st.integers(-(2**63), 2**63) | st.booleans()


@QUICK
@given(st.lists(TEXTS, min_size=5, max_size=5, unique=True), st.lists(TEXTS, min_size=2, max_size=2), TEXTS, NUMBERS)
@example(["code", "dtype", "device", "torch", "atol"], ["a", "A"], "???", 1e-5)
@example(["seed", "rank", "None", "x", "y"], ["reference", "null"], "${x}", 4.096)
@example(["a", "b", "c", "d", "e"], ["a", "b"], ": a", True)
def test_any_text_stays_text(names, solution_names, text, number):
    name, axis, scalar, given_tensor, output = names
    defined = definition(
        name=name,
        description=text,
        axes={axis: {"type": "var"}},
        inputs={given_tensor: tensor(axis, description=text), scalar: {"shape": None, "dtype": "float32"}},
        outputs={output: tensor(axis)},
        constraints=[f"'{text}"],
    )
    rows = [
        {"uuid": text, "axes": {axis: size}, "inputs": {scalar: {"type": "scalar", "value": value}}}
        for size, value in ((3, number), (4, 7))
    ]
    flags = {"cuda_cflags": [f"-DA={printable(text)}"], "ld_flags": []}
    spec = {"files": {"k.cu": "//"}, "languages": ["cuda_cpp"], "compile_options": flags, "target_hardware": [text]}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_problem(Path(scratch, "p"), defined, rows, [solution(own, **spec) for own in solution_names])
        imported = api.import_problems(folder, Path(scratch, "a/b/p.yaml"))
        assert sorted(os.listdir(scratch)) == ["a", "p"] and os.listdir(Path(scratch, "a")) == ["b"]
        assert sorted(os.listdir(imported.config.parent)) == ["p.yaml", "p_files"]
        assert len({own.lower() for own in os.listdir(imported.folder / "solutions")}) == 2
        cases = plan(imported.config)
        assert [case.benchmark.options for case in cases] == [[]] * 2 + [flags["cuda_cflags"]] * 4
        assert cases[0].benchmark.description == printable(" ".join(text.split()))
        code = ast.parse((imported.folder / "problem.py").read_text())
        assert ast.literal_eval(code.body[4].value) == [output]
        size_name, scalar_name, _ = (argument.arg for argument in code.body[5].args.args)
        values = derive_names(cases[0].benchmark, cases[0].values)
        assert (values[size_name], type(number)(values[scalar_name])) == (3, number)


PARTS = st.sampled_from(["..", ".", "", "a", "A", "a.py", "~", "*", "a\\..\\..", "$x", "secret.py", "ROOT"])


@QUICK
@given(st.lists(st.lists(PARTS, min_size=1, max_size=4).map("/".join), min_size=1, max_size=2), st.booleans())
@example(["../secret.py"], False)
@example(["ROOT/secret.py"], False)
@example(["a/../../../../a"], True)
@example(["a/./a.py", "a//a.py"], True)
def test_no_path_of_a_source_leads_outside(paths, is_inline):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "secret.py").write_text("SECRET")
        data = solution()
        for index, path in enumerate(paths):
            data["sources"].append({"path": path.replace("ROOT", scratch), "content": f"# {index}" * is_inline})
        folder = write_problem(root / "p", solutions=[data])
        before = tree(root)
        try:
            own = api.import_problems(folder, root / "p.yaml").folder / "solutions/mine"
        except ConfigError as error:
            assert '"path"' in line_named(str(error)) and tree(root) == before
            return
        written = {path: content for path, content in tree(root).items() if content is not False and path not in before}
        assert sum(path.is_relative_to(own) for path in written) == 1 + len(paths) == len(written) - 4
        assert b"SECRET" not in written.values()


def places(data, key=()):
    yield key
    for name, part in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield from places(part, (*key, name))


SOUND = [definition(), workload(tolerance={"max_atol": 1}), solution()]
ODD = [None, True, -1, 1.5, 10**30, float("nan"), "", "x", "\0", "\ud800", [], [[]], {}, {"type": "var"}]


@settings(QUICK, max_examples=100)
@given(st.sampled_from([key for key in places(SOUND) if len(key) > 1]), st.sampled_from(ODD), st.booleans())
def test_any_value_in_any_place_is_taken_or_refused_with_a_line(key, value, is_data_set):
    owner = parts = json.loads(json.dumps(SOUND))
    for name in key[:-1]:
        owner = owner[name]
    owner[key[-1]] = value
    with tempfile.TemporaryDirectory() as scratch:
        write = write_data_set if is_data_set and key != (0, "name") else write_problem
        folder = write(Path(scratch, "p"), parts[0], parts[1:2], parts[2:])
        try:
            assert plan(api.import_problems(folder, Path(scratch, "p.yaml")).config)
        except ConfigError as error:
            assert line_named(str(error)) and os.listdir(scratch) == ["p"]
