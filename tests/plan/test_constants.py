"""A source's constants in expressions, and its `setup`, planned with the real compilers."""

import pytest

from runner.errors import ConfigError
from runner.plan.planner import plan_job
from runner.worker.compile.builder import signature_of
from tests.planning import jobs, machine, plan

pytest.importorskip("cuda.bindings.nvrtc")

SOURCE = """
#ifndef TILE
#define TILE 16
#endif
static_assert(TILE <= 64, "too large");
#define SUM 1 + 2
#define PAIR 1, 2
#define RATIO 2.0f
#define HUGE_ONE (~0ull)
#ifdef WIDE
constexpr long long kRows = 1ll << 40;
#else
constexpr long long kRows = -TILE;
#endif
const unsigned kNone = 0, kAll = ~0u;
enum { kStages = 3 };
constexpr int kDepth = 1;
__device__ int changing = 5;
template <int N> __global__ void sized() { static_assert(N == 2 * TILE, ""); }
__global__ void k() { constexpr int kLocal = 4; }
namespace inner { constexpr int kDepth = 2; __global__ void k() {} }
"""
HOST = "void prepare(float* table, int count) {}\nvoid twice(int) {}\nvoid twice(float) {}\n"


def written(tmp_path, keys, code=SOURCE):
    (tmp_path / "k.cu").write_text(code)
    defaults = {"kind": "cuda", "source": "k.cu", "entry": "k", "launch": "{grid: 1, block: 1}"}
    file = tmp_path / "b.yaml"
    file.write_text("".join(f"{key}: {value}\n" for key, value in {**defaults, **keys}.items()))
    return file


def compiled(tmp_path, code=SOURCE, **keys):
    (job,) = jobs(written(tmp_path, keys, code))
    return plan_job(job, lambda _: [machine(gpus=1)], signature_of, {})


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=pytest.mark.slow)])
def test_the_values_are_the_compilers(tmp_path, compiler):
    (case,) = compiled(tmp_path, compiler=compiler, let="{all: [TILE, SUM, kRows, kNone, kAll, kStages, kDepth]}")
    assert case.names()["all"] == [16, 3, -16, 0, 2**32 - 1, 3, 1]


def test_they_follow_the_cases_macros_and_flags_and_serve_every_key(tmp_path):
    cases = compiled(
        tmp_path,
        entry="sized",
        axes="{tile: [8, 32, 64, 128]}",
        defines="{TILE: tile}",
        options="[-DWIDE]",
        let="{double: 2 * TILE}",
        template="[double]",
        where="tile < 128 and TILE > 8",
        launch="{grid: 1, block: TILE}",
        require="time_us < kRows",
    )
    assert [(case.kernels[0].threads, case.names()["kRows"]) for case in cases] == [(32, 2**40), (64, 2**40)]


def test_the_users_own_name_wins_and_then_that_of_the_entrys_namespace(tmp_path):
    (case,) = compiled(tmp_path, entry="inner::k", axes="{TILE: 5}", let="{kStages: 7, all: [TILE, kStages, kDepth]}")
    assert case.names()["all"] == [5, 7, 2]


OWN = "constexpr int B = 4; __global__ void k() {}"


@pytest.mark.parametrize(
    ("code", "entry", "value"),
    [
        (f"namespace a {{ {OWN} }} using a::k;", "k", 4),
        (f"namespace a::b {{ {OWN} }} using namespace a;", "b::k", 4),
        (f"namespace a {{ inline namespace v {{ {OWN} }} }}", "a::k", 4),
        (f"namespace {{ {OWN} }}", "k", 4),
        (f"namespace a {{ {OWN} }} namespace b = a;", "b::k", 4),
        ("namespace a { const int B = 4; __global__ void k(); } __global__ void a::k() {} using a::k;", "k", 4),
        ("__global__ void k() {} namespace a { constexpr int B = 4; using ::k; } using namespace a;", "a::k", None),
        ("__global__ void k() {} namespace a { constexpr int B = 4; using ::k; }", "a::k", 8),
        (f"namespace a {{ {OWN} }} namespace b {{ {OWN} }} using a::k;", "a::k", 4),
        (f"namespace a {{ {OWN} }} namespace b {{ {OWN} }} using a::k;", "k", None),
        (f"#define MAKE {OWN}\nnamespace a {{ MAKE }} using a::k;", "k", None),
    ],
)
def test_a_constant_is_the_one_that_the_kernel_sees_or_is_refused(tmp_path, code, entry, value):
    keys = {"code": f"constexpr int B = 8;\n{code}", "entry": entry, "let": "{n: B}", "compiler": "nvrtc"}
    if value is None:
        with pytest.raises(ConfigError, match=r"is not clear|ambiguous"):
            compiled(tmp_path, **keys)
    else:
        assert compiled(tmp_path, **keys)[0].names()["n"] == value


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["PAIR", "RATIO", "HUGE_ONE", "changing", "kLocal"])
def test_what_is_no_integer_constant_is_refused(tmp_path, name, compiler):
    with pytest.raises(ConfigError, match=f"unknown name '{name}'.*no integer macro"):
        compiled(tmp_path, compiler=compiler, let=f"{{all: [TILE, {name}]}}")


def test_a_case_whose_source_does_not_build_is_skipped_if_asked(tmp_path):
    keys = {"axes": "{tile: [32, 128]}", "defines": "{TILE: tile}", "let": "{n: kRows}", "compiler": "nvrtc"}
    fits, too_large = compiled(tmp_path, on_invalid="skip", **keys)
    assert fits.skip is None and "too large" in too_large.skip


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"launch": "{grid: 1, block: TILES}"}, "unknown name 'TILES'"),
        ({"let": "{a: b, b: kStages}", "defines": "{TILE: a}"}, "'a' is known only once the source is built"),
        ({"setup": "prepare", "compiler": "nvrtc"}, "NVRTC compiles no host function"),
        ({"setup": "{entry: prepare, args: [nowhere]}"}, "unknown name 'nowhere'"),
    ],
)
def test_a_mistake_is_told_without_a_build(tmp_path, keys, words):
    with pytest.raises(ConfigError, match=words):
        plan(written(tmp_path, keys))


def test_no_value_is_guessed_without_a_compiler(tmp_path):
    (case,) = plan(written(tmp_path, {"let": "{n: TILE}", "where": "n > 99"}), on=[machine(gpus=1)])
    assert case.skip == "only a compiler can tell TILE"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("prepar", "setup.*names no single host function.*prepare"),
        ("k", "setup.*'k' is a kernel, but `setup` must be a host function"),
        ("prepare", r"setup.args.*prepare\(float\*, int\) takes 2"),
        ("{entry: prepare, args: [null, 0.5]}", "setup.args.*needs a whole number"),
        ("{entry: twice, args: [1]}", "setup.*is overloaded"),
    ],
)
def test_a_setup_is_held_to_its_signature(tmp_path, setup, words):
    with pytest.raises(ConfigError, match=words):
        compiled(tmp_path, SOURCE + HOST, setup=setup)


@pytest.mark.slow
def test_linked_units_have_a_setup_and_the_constants_of_the_entrys_own_unit(tmp_path):
    (tmp_path / "other.cu").write_text("#define TILE 99\n__global__ void other() {}\n")
    keys = {"source": "[k.cu, other.cu]", "options": "[-rdc=true]", "let": "{n: TILE}"}
    (case,) = compiled(tmp_path, SOURCE + HOST, setup='{entry: "twice(float)", args: [0.5]}', **keys)
    assert (case.skip, case.names()["n"]) == (None, 16)


def test_a_variant_of_another_kind_does_not_inherit_setup(tmp_path):
    (tmp_path / "f.py").write_text("def make(): pass\n")
    python = "{kind: python, call: torch.sum}"
    cases = plan(written(tmp_path, {"setup": "{entry: prepare}", "variants": f"{{own: {{}}, other: {python}}}"}))
    assert [case.benchmark.setup is None for case in cases] == [False, True]
    cuda = "{kind: cuda, source: k.cu, entry: k}"
    (tmp_path / "p.yaml").write_text(f'{{kind: python, setup: "f.py:make", variants: {{own: {{}}, other: {cuda}}}}}')
    assert [case.benchmark.setup is None for case in plan(tmp_path / "p.yaml")] == [False, True]
