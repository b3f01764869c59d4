"""Files as people save them."""

import codecs
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.loader import MAX_FILE_BYTES, read_document
from runner.errors import ConfigError
from tests.planning import config, names, plan

CLEAN = """\
bench:
  mine:
    kind: collective
    op: all_reduce
    axes: {world_size: [2, 4], size: 1KiB..4KiB, dtype: float32}
    measure: {cache: warm, warmup: 200us}
"""
ANCHORED = """\
x-shared: &shared {kind: collective, op: broadcast}
bench:
  mine:
    <<: *shared
    op: all_reduce
    axes: {world_size: [2, 4], size: 1KiB..4KiB, dtype: float32}
    measure: {cache: warm, warmup: 200us}
"""
SAVED = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n".encode(),
    "a closing marker": f"---\n{CLEAN}---\n".encode(),
    "comments": f"# größe 大小 размер 🙂\n# @package _global_\n{CLEAN}".encode(),
    "a comment in another encoding": "# größe\n".encode("cp1252") + CLEAN.encode(),
    "anchors": ANCHORED.encode(),
    "quoted numbers": CLEAN.replace("[2, 4]", "['2', \"4\"]").encode(),
    "letter case": CLEAN.replace("collective", "Collective").replace("all_reduce", "ALL_REDUCE").replace("KiB", "kib")
    .replace("float32", "FP32").replace("warm,", "Warm,").replace("200us", "200 µS").encode(),
}  # fmt: skip


@pytest.mark.parametrize("form", SAVED)
def test_a_file_gives_the_same_plan_however_it_was_saved(tmp_path, form):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    saved = tmp_path / "mes réglages (2)" / "é x.yml"
    saved.parent.mkdir()
    saved.write_bytes(SAVED[form])
    seen = [
        [(case.name, case.axes, case.benchmark.measure) for case in plan(path)]
        for path in (saved, tmp_path / "clean.yaml")
    ]
    assert seen[0] == seen[1]
    assert len(seen[0]) == 6


PYTHON = "kind: python\ncall: torch.sum\n"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (PYTHON + "axes:\n\tn: 1\n", 4, "no tabs"),
        (PYTHON + "axes: {n: 1}\naxes: {n: 2}\n", 4, "duplicate key 'axes'.* line 3"),
        (PYTHON + "axes:\xa0\n  n: 1\n", 3, "non-breaking space"),
        (PYTHON + "axes: {m:1}\n", 3, "needs a space"),
        (PYTHON + "axes:\n  n: 1,024\n", 4, "one number or a list"),
        (PYTHON + "axes: {n: [1,024]}\n", 3, "one number or two"),
        (PYTHON + "axes:\n  n: 2^20\n", 4, r"2\*\*20"),
        (PYTHON + "axes: {n: 4}\nargs: [min(n, 2)]\n", 4, "splits a call"),
        (PYTHON + "axes: {dtype: “float32”}\n", 3, "typographic"),
        (PYTHON + "axes: {n: 3}\ntensors:\n  x: {shape: [n / 2]}\n", 5, "1.5.* not a whole number"),
        (PYTHON + "let:\n  a: b + 1\n  b: a + 1\n", 4, "cycle"),
        (PYTHON + "axes:\n  seed: [1, 2]\n", 4, "root key"),
        (PYTHON + "tensor: {}\n", 3, "Did you mean 'tensors'"),
        (PYTHON + "measure:\n  sample: 3\n", 4, "Did you mean 'samples'"),
        (PYTHON + "axes: {n: []}\n", 3, "no values"),
        (PYTHON + "args: [y]\n", 3, "unknown name 'y'"),
        (PYTHON + "description: ${a + b}\n", 3, "interpolation"),
        (PYTHON + "description: ${nothing}\n", 3, "nothing"),
        (PYTHON + "---\nkind: cuda\n", 4, "second YAML document"),
        (PYTHON + "args: !!python/object/apply:os.getcwd []\n", 3, "tag"),
        (PYTHON + "args: &a [*a]\n", 3, "anchor"),
        (PYTHON + "tensors: {x: {shape: 1}}\nreset: x\nmeasure: {batch: 2}\n", 5, "batch must be 1"),
        ("kind: python\ncall: absent.py:f\n", 2, "no file"),
        ("defaults:\n  - bench: matmull\n", 2, "Did you mean 'matmul'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_file_line_and_cause(tmp_path, text, line, cause):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"mine\.yaml:{line}: .*{cause}"):
        plan(tmp_path / "mine.yaml")


def bomb(first, item):
    return "x-0: " + first + "\n" + "".join(f"x-{n}: &a{n} {item(n - 1)}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (MAX_FILE_BYTES + 1), "larger than"),
        ("a: " + "[" * 100_000, "nests"),
        ("".join(" " * depth + "a:\n" for depth in range(100)), "nests"),
        (bomb("&a0 [1]", lambda n: "[" + f"*a{n}," * 9 + "]"), "aliases"),
        ("tags:\n  t0: x\n" + "".join(f"  t{n + 1}: '" + f"${{tags.t{n}}}" * 9 + "'\n" for n in range(12)), "expand"),
        (PYTHON + "axes: {a: 1..1e6:+1, b: 1..1e6:+1, c: 1..1e6:+1}", "limit is 1,000,000"),
        (PYTHON + "axes:\n" + "".join(f"  a{n}: 0.{n}..99999:+0.1\n" for n in range(900)), "far too many"),
    ],
    ids=["size", "brackets", "indents", "aliases", "interpolations", "cases", "ranges"],
)
def test_limits_refuse_before_expanding(tmp_path, text, cause):
    (tmp_path / "large.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        config(tmp_path / "large.yaml")


def test_yaml_1_1_surprises_stay_as_typed(kernrig):
    path = kernrig.write("a.yaml", PYTHON + "axes: {mode: [off, no, '1:30', 010]}\nenv: {SHA: 12e4567, V: 1.10}\n")
    assert names(path) == ["a[mode=off]", "a[mode=no]", "a[mode=1:30]", "a[mode=010]"]
    assert config(path).bench["a"].env == {"SHA": "12e4567", "V": "1.10"}


def test_inline_code_is_not_interpolated(kernrig):
    code = "// ${N} ${a + b} \\${x}"
    path = kernrig.write("a.yaml", f"kind: cuda\nentry: k\nlaunch: {{grid: 1, block: 1}}\ncode: |-\n  {code}\n")
    assert config(path).bench["a"].code == code


PIECES = [*"[]{}:,-&*!|>'\"#?%@ \t\n", "a", "1", ": ", "\n  ", "<<", "---", "\\", "\x00", "\ufeff", "${", "%YAML 1."]


@given(st.one_of(st.binary(max_size=40), st.lists(st.sampled_from(PIECES), max_size=25).map("".join).map(str.encode)))
def test_any_bytes_give_a_document_or_our_error(tmp_path, content):
    (tmp_path / "any.yaml").write_bytes(content)
    with contextlib.suppress(ConfigError):
        assert isinstance(read_document(tmp_path / "any.yaml").data, dict)
