"""Imported problems run, with the inputs and the verdicts of their own harnesses."""

import math
import runpy
import sys

import pytest
import torch
from safetensors.torch import save_file

from runner import api
from runner.worker import problem_harness
from tests.planning import config, names
from tests.support.problems import definition, solution, tensor, workload, write_data_set, write_problem

INTO = {"destination_passing_style": True}


def verdicts(kernrig, *words, by=(), code=1):
    """Import the folder `p` and run it. Each solution gets `checked`, its warnings or its status."""
    kernrig("import", "p", "-o", "p.yaml")
    told = {}
    for result in kernrig.quick("p.yaml", "threads=1", *words, code=code):
        name = result["axes"]["variant"]
        assert result["baseline"] == "reference" and result["candidate"] == (name != "reference")
        if name == "reference":
            assert result["status"] == "ok"
        else:
            key = (name, *(result["axes"][axis] for axis in by)) if by else name
            told[key] = "checked" if result["checked"] and result["status"] == "ok" else result["status"]
    return told


def changed(name, statement, **spec):
    return solution(name, f"def run(x, w, shift):\n    y = x * w + shift\n    {statement}\n    return y\n", **spec)


def test_both_calling_styles_are_held_against_the_reference(kernrig):
    into = "def run(x, w, shift, y):\n    {}\n".format
    package = {
        "src/main.py": "from src.parts import scaled\nimport reference\ndef run(x, w, s): return scaled(x, w) + s",
        "src/parts.py": "def scaled(x, w): return x * w",
        "reference.py": "OWN = True",
    }
    solutions = [
        solution(),
        solution("into", into("y.copy_(x * w + shift)"), **INTO),
        solution("into_and_back", into("y.copy_(x * w + shift); return 0"), **INTO),
        solution("by_name", "def run(x, w, shift):\n    return {'y': x * w + shift}"),
        solution("by_variable", "def run(x, w, shift):\n    out = {'y': x * w + shift}\n    return out"),
        solution("in_tuple", "def run(x, w, shift):\n    return (x * w + shift,)"),
        solution("package", files=package),
        solution("beside", files={"kept.py": ""}),
        solution("adds_to_zeros", into("y += x * w + shift"), **INTO),
        solution("idle", into("pass"), **INTO),
        solution("skips_a_row", into("y[1:] = (x * w + shift)[1:]"), **INTO),
        changed("no_shift", "y -= shift"),
        changed("narrow", "y = y.half()"),
        changed("flat", "y = y.flatten()"),
    ]
    write_problem(kernrig.folder / "p", solutions=solutions)
    kernrig.write("p/kept.py", "def run(x, w, shift): return x * w + shift")
    right = ["mine", "into", "into_and_back", "by_name", "by_variable", "in_tuple", "package", "beside"]
    right.append("adds_to_zeros")
    wrong = ["idle", "skips_a_row", "no_shift", "narrow", "flat"]
    assert verdicts(kernrig) == dict.fromkeys(right, "checked") | dict.fromkeys(wrong, "wrong")


def test_each_workload_has_its_own_tolerance(kernrig):
    tolerances = {
        4: {},
        5: {"required_matched_ratio": 1.0},
        6: {"max_error_cap": 0.5},
        7: {"max_atol": 0.2, "max_rtol": 0, "required_match_ratio": 1},
    }
    workloads = [workload(rows, tolerance=tolerance) for rows, tolerance in tolerances.items()]
    solutions = [changed("one_off", "y[0, 0] += 1"), changed("all_off", "y += 0.15")]
    write_problem(kernrig.folder / "p", workloads=workloads, solutions=solutions)
    passed = {key for key, verdict in verdicts(kernrig, by=["rows"]).items() if verdict != "wrong"}
    assert passed == {("one_off", 4), ("all_off", 7)}


@pytest.mark.parametrize(
    ("actual", "expected", "keys", "problem"),
    [
        ([-math.inf, 1], [-math.inf, 1], {}, "1 of the reference's values are NaN or infinite"),
        ([-math.inf, 1], [-math.inf, 1], {"allow_negative_inf": True}, None),
        ([-math.inf, 1], [0, 1], {"allow_negative_inf": True, "matched_ratio": 0}, "1 of its values are NaN"),
        ([math.inf, 1], [math.inf, 1], {"allow_negative_inf": True}, "NaN or infinite"),
        ([1, 2, 3, 9], [1, 2, 3, 4], {"matched_ratio": 0.75}, None),
        ([1, 2, 9, 9], [1, 2, 3, 4], {"matched_ratio": 0.75}, "2 of 4 values are beyond the tolerance, and 75%"),
        ([1, 9], [1, 4], {"matched_ratio": 0, "error_cap": 5}, None),
        ([1, 9], [1, 4], {"matched_ratio": 0, "error_cap": 4}, "the largest error is 5, above the cap of 4"),
        ([], [], {}, None),
    ],
)
def test_the_rule_of_the_harness(actual, expected, keys, problem):
    sides = [torch.tensor(values, dtype=torch.float32) for values in (actual, expected)]
    keys = {"matched_ratio": 1, "error_cap": math.inf, "allow_negative_inf": False, **keys}
    if problem is None:
        problem_harness.require_close(*sides, lambda size: 0.01 * size, **keys)
    else:
        with pytest.raises(AssertionError, match=problem):
            problem_harness.require_close(*sides, lambda size: 0.01 * size, **keys)


def test_custom_inputs_derived_axes_and_several_outputs(kernrig):
    reference = (
        "import torch\n"
        "def make(sizes, device):\n"
        "    assert type(sizes['half size']) is int and sizes['gain'] == 3\n"
        "    return {'order': torch.randperm(sizes['device'], device=device)[: sizes['half size']]}\n"
        "def run(values, order, gain):\n"
        "    return {'largest': values.max().item(), 'picked': values[order] * gain}\n"
    )
    defined = definition(
        axes={"half size": {"type": "expr", "expression": "device / 2"}, "device": {"type": "var"}},
        inputs={
            "values": tensor("device", "3"),
            "order": tensor("half size", dtype="int64"),
            "gain": {"shape": None, "dtype": "int32"},
        },
        outputs={"picked": tensor("half size", "3"), "largest": {"shape": None, "dtype": "float32"}},
        reference=reference,
        custom_inputs_entrypoint="make",
    )
    inputs = {"order": {"type": "custom"}, "gain": {"type": "scalar", "value": 3}}
    solutions = [
        solution("right", "def run(v, order, gain):\n    return gain * v[order], float(v.amax())"),
        solution("into", "def run(v, order, gain, a, b):\n    a[:] = gain * v[order]\n    b.fill_(v.amax())", **INTO),
        solution("smallest", "def run(v, order, gain):\n    return gain * v[order], float(v.amin())"),
        solution("unordered", "def run(v, order, gain):\n    return gain * v[: len(order)], float(v.amax())"),
    ]
    write_problem(kernrig.folder / "p", defined, [{"uuid": "a", "axes": {"device": 64}, "inputs": inputs}], solutions)
    told = verdicts(kernrig, "device_=16")
    assert told == {"right": "checked", "into": "checked", "smallest": "wrong", "unordered": "wrong"}


def saved(path, key="w"):
    return {"w": {"type": "safetensors", "path": path, "tensor_key": key}}


def test_a_data_set_with_saved_tensors(kernrig):
    folder = kernrig.folder / "p"
    workloads = [workload(4, saved("./blob/a.safetensors", key)) for key in ("ones", "twos")] + [workload(5)]
    solutions = [
        solution("forgets_w", "def run(x, w, shift):\n    return x + shift", language="python"),
        solution("into", "def run(x, w, shift, y):\n    y.copy_(x * w + shift)", language="triton", **INTO),
        solution("adds", "def run(x, w, shift, y):\n    y += x * w + shift", language="python", **INTO),
        changed("one_off", "y[0, 0] += 1", language="python"),
    ]
    write_data_set(folder, definition(constraints=["w.shape[0] == cols"]), workloads, solutions)
    (folder / "blob").mkdir()
    save_file({"ones": torch.ones(50), "twos": torch.full([50], 2.0)}, folder / "blob/a.safetensors")
    told = verdicts(kernrig, by=["workload"])
    assert {key for key, verdict in told.items() if verdict != "wrong"} == {
        ("forgets_w", 0),
        *(("into", number) for number in range(3)),
    }
    (result,) = kernrig.quick("p.yaml", "cols=8", "workload=0", "variant=reference", code=1)
    assert "was saved with the shape [50], but the axes give [8]" in result["reason"]


def problem_file(folder, monkeypatch):
    """Import the problem in a folder, and run the Python that is written for it."""
    imported = api.import_problems(folder, folder.with_suffix(".yaml"))
    with monkeypatch.context() as patch:
        patch.syspath_prepend(imported.folder)
        try:
            return runpy.run_path(imported.folder / "problem.py")
        finally:
            del sys.modules["harness"], sys.modules["reference"]


def test_flashinfer_allows_the_larger_of_the_two_errors_and_sol_execbench_their_sum(tmp_path, monkeypatch):
    arguments = torch.tensor([1.015]), torch.tensor([1.0]), 0.01, 0.01, 1, "inf", False
    problem_file(write_problem(tmp_path / "sol"), monkeypatch)["close"](*arguments)
    with pytest.raises(AssertionError, match="beyond the tolerance"):
        problem_file(write_data_set(tmp_path / "trace"), monkeypatch)["close"](*arguments)


def test_random_inputs_follow_their_names_in_sol_execbench_only(tmp_path, monkeypatch):
    holds = {
        "input_layernorm_weight": lambda made: (made == 1).all(),
        "norm2_bias": lambda made: (made == 0).all(),
        "attention_mask": lambda made: torch.equal(made < -1e38, torch.ones(50, 50).triu(1).bool()),
        "drop_mask": lambda made: set(made.unique().tolist()) == {0, 1},
        "cos": lambda made: made.abs().max() <= 1 and made.mean() > 0.5,
        "rstd": lambda made: made.min() >= 0.1,
        "A_log": lambda made: made.min() >= -5 and made.max() <= -1,
        "routing_weights": lambda made: torch.allclose(made.sum(-1), torch.ones(50)),
        "up_proj": lambda made: 0.12 < made.std() < 0.16,
    }
    inputs = dict.fromkeys(holds, tensor("rows", "cols"))
    others = {"ids": tensor("rows", "cols", dtype="int32"), "codes": tensor("rows", "cols", dtype="float8_e4m3fn")}
    for write in (write_problem, write_data_set):
        rows = [{"uuid": "a", "axes": {"rows": 50}, "inputs": {}}]
        folder = write(tmp_path / write.__name__, definition(inputs=inputs | others), rows)
        torch.manual_seed(0)
        *made, ids, codes = problem_file(folder, monkeypatch)["inputs"](50, 50, torch.device("cpu"))
        followed = {name for name, values in zip(holds, made, strict=True) if holds[name](values)}
        assert followed == (holds.keys() if write is write_problem else set())
        assert -1024 <= ids.min() < -900 and 900 < ids.max() < 1024 and codes.float().abs().max() == 2


def test_a_constraint_holds_for_the_axes_of_an_override_too(tmp_path, monkeypatch):
    folder = write_data_set(tmp_path / "p", definition(constraints=["x.shape[-1] % 2 == 0"]))
    with pytest.raises(AssertionError, match=r"break x.shape\[-1\] % 2 == 0"):
        problem_file(folder, monkeypatch)["inputs"](4, 7, 2, torch.device("cpu"))


def test_definitions_are_benchmarks_and_can_be_chosen(tmp_path):
    folder = write_data_set(tmp_path / "p", workloads=[workload(rows) for rows in range(1, 21)])
    write_data_set(folder, definition(name="moe_a", op_type="moe"), [workload(3), workload(3)], under="traces")
    write_data_set(folder, definition(name="top_k", op_type="sampling"))
    whole = api.import_problems(folder, tmp_path / "all.yaml")
    assert whole.benchmarks == [("affine", 20, []), ("moe_a", 1, [])]
    assert "left out 'top_k'" in whole.notices[0] and f"# {whole.notices[0]}\n" in whole.config.read_text()
    assert names(whole.config, "bench=affine", "rows=17", "cols=8") == ["affine[cols=8,rows=17,variant=reference]"]
    ratios = {name: bench.let["matched_ratio"] for name, bench in config(whole.config).bench.items()}
    assert ratios == {"affine": 1, "moe_a": 0.95}
    assert api.import_problems(folder, tmp_path / "one.yaml", ["moe_*"]).benchmarks == [("moe_a", 1, [])]


def test_a_folder_of_problems_with_solutions_by_any_name(tmp_path):
    for name in ("a", "b"):
        folder = write_problem(tmp_path / "p" / name, solutions=[solution(name), solution("reference")])
    (folder / "solution_00.json").rename(folder / "fast.json")
    (folder / "config.json").write_text("[1]")
    imported = api.import_problems(tmp_path / "p", tmp_path / "p.yaml")
    assert imported.benchmarks == [("affine", 1, ["a", "reference_2"]), ("affine_2", 1, ["b", "reference_2"])]
    assert imported.notices == [f"{folder}/config.json is not used, since it is no solution"]


def test_a_variant_of_ones_own_takes_one_line(kernrig):
    write_problem(kernrig.folder / "p")
    kernrig("import", "p", "-o", "out/p.yaml")
    kernrig.write("out/own.py", "def run(x, w, shift): return x * w - shift")
    with (kernrig.folder / "out/p.yaml").open("a") as file:
        file.write("      own: {call: own.py:run}\n")
    assert [result["status"] for result in kernrig.quick("out/p.yaml", code=1)] == ["ok", "wrong"]


def test_sources_and_flags_reach_the_extension(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
    files = {"api.h": "#include <cutlass/gemm.h>", "main.cpp": "//", "k.cu": "//", "unused/k.cu": "//"}
    flags = {"cflags": ["-DN=2", "-ffast-math"], "ld_flags": ["-lm"]}
    solutions = [
        solution("flags", files=files, languages=["cutlass"], compile_options=flags),
        solution("host", files={"main.cpp": "//"}, languages=["cublas"], dependencies=["cublas"]),
    ]
    imported = api.import_problems(write_problem(tmp_path / "p", solutions=solutions), tmp_path / "p.yaml")
    _, with_flags, host = config(imported.config).bench["affine"].variants.values()
    own = imported.folder / "solutions/flags"
    assert (with_flags.call, with_flags.source_paths) == (f"{own}/main.cpp:run", (f"{own}/k.cu",))
    includes = [f"-I{tmp_path}/include", f"-I{tmp_path}/tools/util/include", "-I."]
    assert (with_flags.options, with_flags.folder) == (["-DN=2", "-O3", "--use_fast_math", "-lm", *includes], str(own))
    assert "cflags: left out -ffast-math" in imported.notices[0]
    assert host.compiles_cuda and host.options == ["-lcuda", "-lcublas", "-lcublasLt"]


def test_a_triton_solution_runs_in_the_interpreter(kernrig):
    pytest.importorskip("triton")
    code = """
        import triton
        import triton.language as tl

        @triton.jit
        def affine(x, w, y, shift, cols):
            at = tl.arange(0, 64)
            row, inside = tl.program_id(0) * cols + at, at < cols
            tl.store(y + row, tl.load(x + row, inside) * tl.load(w + at, inside) + shift, inside)

        def run(x, w, shift, y):
            affine[(len(x),)](x, w, y, shift, len(w))
    """
    spec = {"languages": ["triton"], **INTO}
    solutions = [solution("right", code, **spec), solution("short", code.replace("< cols", "< cols - 1"), **spec)]
    write_problem(kernrig.folder / "p", solutions=solutions)
    assert verdicts(kernrig, "env.TRITON_INTERPRET=1") == {"right": "checked", "short": "wrong"}
