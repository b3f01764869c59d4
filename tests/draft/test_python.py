"""Drafts of functions, modules and Triton kernels: they plan and run as they stand, and give the right answer."""

import keyword
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from runner.config.overrides import ROOT_KEYS
from runner.draft.target import Target
from runner.expressions import CONSTANTS
from runner.runs.finished import Listener
from tests.planning import machine, plan

PROBLEM = """
    import torch
    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layer = torch.nn.Linear(width, 3)
        def forward(self, x):
            return self.layer(x)
    def get_inputs():
        return [torch.rand(4, 7)]
    def get_init_inputs():
        return [7]
"""
CODE = """
    import torch
    from torch import nn
    def attend(q, k, /, heads: int, scale, dim, causal, *, mask: torch.Tensor, eps=1e-3):
        return (q.view(heads, -1, q.shape[1]) @ k * scale).softmax(dim) + mask.sum() + causal
    def lookup(table, ids):
        return table[ids[0]]
    def make(n, dtype, device):
        return torch.ones(n, dtype=dtype, device=device)
    class Base(nn.Module):
        def forward(self, x):
            return self.layer(x)
    class Conv(Base):
        def __init__(self, in_channels, out_channels, kernel_size, bias=True):
            super().__init__()
            self.layer = nn.Conv1d(in_channels, out_channels, kernel_size)
    class Settings:
        pass
    if __name__ == "__main__":
        def hidden(): pass
"""
KERNELS = """
    import triton
    import triton.language as tl

    @triton.jit
    def put(to, at, value, limit):
        tl.store(to + at, value, mask=at < limit)

    @triton.jit
    def twice(x):
        return 2 * x

    @triton.jit
    def gather(src, where, dst, factor, total, BLOCK: tl.constexpr, NEGATE: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        rows = tl.load(where + at, mask=at < total, other=0)
        value = tl.load(src + rows) * factor
        if NEGATE:
            value = -value
        put(dst, at, twice(value), total)

    @triton.jit
    def rows(out_ptr, x_ptr, x_row_stride, out_row_stride, n_cols, BLOCK: tl.constexpr):
        row, at = tl.program_id(0), tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * x_row_stride + at, mask=at < n_cols, other=0)
        tl.store(out_ptr + row * out_row_stride + at, x - tl.sum(x), mask=at < n_cols)

    @triton.jit
    def product(a_ptr, b_ptr, c_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
                BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
        m = tl.program_id(0) // tl.cdiv(N, BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        n = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            a = tl.load(a_ptr + m * stride_am + k[None, :] * stride_ak)
            total += tl.dot(a, tl.load(b_ptr + k[:, None] * stride_bk + n * stride_bn))
        tl.store(c_ptr + m * stride_cm + n * stride_cn, total)

    @triton.jit
    def tiles(source, target, rows, cols, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
        m, n = tl.program_id(0) * TILE_M, tl.program_id(1) * TILE_N
        target.store([m, n], source.load([m, n]) + 1)

    def configs():
        return [triton.Config({"TILE": size}) for size in (64, 128)]

    @triton.autotune(configs(), key=["size"])
    @triton.heuristics({"EVEN": lambda args: args["size"] % 128 == 0})
    @triton.jit
    def tuned(x, TILE: tl.constexpr, size, EVEN: tl.constexpr, MODE: tl.constexpr):
        at = tl.program_id(0) * TILE + tl.arange(0, TILE)
        tl.store(x + at, tl.load(x + at) + 1, mask=at < size)

    def launch(x, count):
        grid = lambda meta: (triton.cdiv(count, 2 * meta["TILE"]),)
        tuned[grid](x, size=count, MODE="fast")
"""


def drafted(kernrig, target, check=""):
    kernrig("init", target, "-o", "b.yaml")
    path = kernrig.folder / "b.yaml"
    draft = YAML(typ="safe").load(path)
    assert "check" not in draft
    path.write_text(path.read_text() + check)
    return draft


def test_a_kernelbench_problem_runs_by_its_own_functions(kernrig):
    kernrig.write("1_problem.py", PROBLEM)
    assert drafted(kernrig, "1_problem.py:Model") == {
        "kind": "python",
        "module": "1_problem.py:Model",
        "init": "1_problem.py:get_init_inputs",
        "inputs": "1_problem.py:get_inputs",
    }
    assert [(result["status"], result["checked"]) for result in kernrig.quick("b.yaml")] == [("ok", False)]


@pytest.mark.parametrize("name", ["attend", "lookup", "make", "Conv"])
def test_functions_and_modules_run_as_drafted(kernrig, name):
    kernrig.write("f.py", CODE)
    drafted(kernrig, f"f.py:{name}")
    assert kernrig.quick("b.yaml")[0]["status"] == "ok"


def test_a_file_without_torch_gets_its_own_arrays(kernrig):
    kernrig.write("f.py", "import numpy as np\ndef f(x): return x.astype(np.float64)")
    assert drafted(kernrig, "f.py:f")["arrays"] == "numpy"


@pytest.mark.parametrize(
    ("name", "expect", "sizes"),
    [
        ("gather", "dst: '2 * factor * src[where]'", ["total=3000"]),
        ("rows", "out: 'x - x.sum(1, keepdim=true)'", ["rows=5", "n_cols=100"]),
        ("tiles", "target: source + 1", ["rows=40", "cols=96"]),
        ("product", "c: a @ b", ["M=32", "N=64", "K=96"]),
    ],
)
def test_a_triton_draft_gives_the_right_answer_at_other_sizes(kernrig, name, expect, sizes):
    kernrig.write("k.py", KERNELS)
    drafted(kernrig, f"k.py:{name}", f"check: {{expect: {{{expect}}}}}\n")
    (result,) = kernrig.quick("b.yaml", "env.TRITON_INTERPRET=1", *sizes)
    assert (result["status"], result["checked"]) == ("ok", True)


def test_a_tuned_kernel_is_launched_as_its_file_does(kernrig):
    kernrig.write("k.py", KERNELS)
    draft = drafted(kernrig, "k.py:tuned")
    assert (draft["args"], draft["kwargs"]) == (["x"], {"size": "size", "MODE": "'fast'"})
    assert (draft["launch"], draft["tensors"]) == ({"grid": "ceil(size / (2 * TILE))"}, {"x": {"shape": ["size"]}})
    assert "could not compile" not in kernrig("plan", "b.yaml").stderr


@pytest.mark.parametrize(
    ("above", "inside", "is_followed"),
    [
        ("", "blocks = n // 4", True),
        ("SIDE = 4", "blocks = n // SIDE", True),
        ("", "blocks = n // 4; blocks *= 2", False),
        ("", "blocks = n // 4\n    if n % 4: blocks = n", False),
        ("", "blocks = n // 4\n    for blocks in (1, 2): pass", False),
        ("SIDE = 4\nif big: SIDE = 8", "blocks = n // SIDE", False),
        ("SIDE = 4\ndef tune():\n    global SIDE\n    SIDE = 8", "blocks = n // SIDE", False),
    ],
)
def test_a_launch_is_followed_only_through_names_that_are_set_once(kernrig, above, inside, is_followed):
    kernel = "import triton\n@triton.jit\ndef k(x, n): tl.store(x + tl.program_id(0) % n, 1)"
    kernrig.write("k.py", f"{kernel}\n{above}\ndef launch(x, n):\n    {inside}\n    k[(blocks,)](x, n)")
    assert ("as the file launches it" in kernrig("init", "k.py:k").stdout) == is_followed


@pytest.mark.parametrize(
    "start",
    [
        "import warp as wp\n@wp.kernel",
        "from numba import cuda\n@cuda.jit(debug=True)",
        "from warp import kernel\n@kernel",
    ],
)
def test_a_kernel_that_cannot_be_called_gets_no_draft(kernrig, start):
    kernrig.write("f.py", f"{start}\ndef f(x): pass")
    assert "docs/languages.md" in kernrig("init", "f.py:f", code=2).stderr


@pytest.mark.parametrize(
    ("model", "parameters", "is_taken_up"), [("Model", "a", False), ("Net", "a, b", False), ("Net", "a", True)]
)
def test_get_inputs_is_not_given_to_a_helper(kernrig, model, parameters, is_taken_up):
    kernrig.write("f.py", PROBLEM.replace("Model", model) + f"    def helper({parameters}): pass")
    assert ("inputs" in drafted(kernrig, "f.py:helper")) == is_taken_up


def test_a_sequence_is_no_tensor(kernrig):
    kernrig.write(
        "f.py", "import torch\ndef f(xs: list, shape: tuple, dims: list[int]):\n return xs[0].view(shape).sum(dims)"
    )
    assert drafted(kernrig, "f.py:f")["tensors"].keys() == {"xs"}
    assert kernrig.quick("b.yaml")[0]["status"] == "ok"


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("from compat import triton\n@triton.jit(debug=True)\ndef f(x): pass", "triton"),
        ("from triton import jit\n@jit\ndef f(x): pass", "triton"),
        ("import triton\ndef f(x): pass\nf = triton.jit(f)", "triton"),
        ("from numba import jit\n@jit\ndef f(x): pass", "python"),
        ("import triton, jax\n@jax.jit\ndef f(x): pass", "python"),
    ],
)
def test_a_triton_kernel_is_known_by_its_decorator(kernrig, code, kind):
    kernrig.write("f.py", code)
    assert drafted(kernrig, "f.py:f")["kind"] == kind


def test_a_file_alone_is_listed_and_never_run(kernrig):
    kernrig.write("f.py", CODE + "    raise SystemExit(open('ran', 'w'))")
    kernrig.write("k.py", KERNELS)
    listed = kernrig("init", "f.py").stdout + kernrig("init", "k.py").stdout
    assert dict(re.findall(r":(\w+) +(.*) \(", listed)) == {
        **dict.fromkeys(["Base", "Conv"], "module"),
        **dict.fromkeys(["attend", "lookup", "make", "configs", "launch"], "function"),
        **dict.fromkeys(["put", "gather", "rows", "product", "tiles", "tuned"], "Triton kernel"),
    }
    assert "call: f.py:make" in kernrig("init", "f.py:make").stdout.replace("'", "")
    assert sorted(path.name for path in kernrig.folder.iterdir()) == ["f.py", "k.py"]


def test_nothing_is_overwritten_or_written_through_a_link(kernrig):
    kernrig.write("f.py", CODE)
    mine = kernrig.write("mine.yaml", "mine")
    (kernrig.folder / "link.yaml").symlink_to("absent.yaml")
    for name in ("mine.yaml", "link.yaml"):
        assert "overwrites nothing" in kernrig("init", "f.py:make", "-o", name, code=2).stderr
    assert mine.read_text() == "mine" and not (kernrig.folder / "absent.yaml").exists()


@pytest.mark.parametrize("folder", ["plain", "a b: #c", "~", "${x}", "[é], 'q'"])
def test_paths_lead_from_the_draft_to_the_code(kernrig, folder):
    code = kernrig.write(f"{folder}/f.py", CODE)
    (kernrig.folder / "deep/er").mkdir(parents=True)
    (kernrig.folder / "link").symlink_to("deep/er")
    for output in ("b.yaml", "new/b.yml", "link/b.yaml"):
        kernrig("init", f"{code}:make", "-o", output)
        assert plan(kernrig.folder / output)[0].benchmark.call == f"{code}:make"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "give one target"),
        (["f.py:make", "n=4"], "give one target"),
        (["torch.matmul"], "names no Python or CUDA file"),
        (["g.py:make"], "there is no file g.py"),
        (["f.py:mak"], "Did you mean 'make'"),
        (["f.py:Settings"], "no kernel, function or module 'Settings'"),
        (["f.py", "-o", "b.yaml"], "-o needs something to draft"),
        (["f.py:make", "-o", "b.txt"], "must end in .yaml"),
        (["f.py:make", "-o", "f.py/b.yaml"], "cannot write"),
        (["empty.cu"], "defines no kernel"),
        (["broken.py"], "line 1"),
    ],
)
def test_bad_arguments_are_explained(kernrig, arguments, said):
    for name, text in {"f.py": CODE, "empty.cu": "", "broken.py": "def f(:"}.items():
        kernrig.write(name, text)
    assert said in kernrig("init", *arguments, code=2).stderr
    assert not list(kernrig.folder.glob("b.*"))


AWKWARD = [*ROOT_KEYS, *CONSTANTS, "variant", "result", "rank", "world_size", "sm_count", "device_type", "out_dtype",
           "dtype", "n", "n_", "rows", "batch", "size", "no", "on", "NULL", "M", "N", "K", "stride", "x_ptr", "x",
           "in_ptr", "BLOCK", "eps", "é"]  # fmt: skip
NAMES = st.sampled_from([name for name in AWKWARD if not keyword.iskeyword(name)])


@settings(max_examples=40)
@given(
    st.dictionaries(
        NAMES, st.sampled_from(["", ": int", ": float", ": tl.constexpr", ": Tensor", ": str"]), max_size=8
    ),
    st.sampled_from(["function", "module", "kernel"]),
)
def test_a_draft_plans_whatever_its_parameters_are_called(tmp_path_factory, parameters, sort):
    folder = tmp_path_factory.mktemp("names")
    listed = ", ".join(name + annotation for name, annotation in parameters.items())
    first = next(iter(parameters), 0)
    texts = {
        "function": f"def f({listed}): pass",
        "module": f"class f(nn.Module):\n def __init__(self, {listed}): pass\n def forward(self, {listed}): pass",
        "kernel": f"import triton\n@triton.jit\ndef f({listed}): tl.store({first}, tl.program_id(1))",
    }
    (folder / "f.py").write_text(texts[sort])
    (folder / "b.yaml").write_text(Target(f"{folder}/f.py:f").draft(folder, Listener()))
    assert len(plan(folder / "b.yaml", on=[machine(gpus=1)])) == 1
