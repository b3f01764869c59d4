"""Every reader takes the same encodings, and stops at its limits."""

import gzip
import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.loader import read_document
from runner.config.points import read_points
from runner.errors import BadValue, ConfigError
from runner.importers.files import read_files
from runner.importers.torch_trace import is_trace, read_trace
from runner.plan.datafiles import form_in
from runner.textfiles import MAX_DEPTH, JsonLimits, printable
from tests.nccl_logs import json_log, text_log
from tests.planning import config

CALL = {"ph": "X", "name": "nccl:all_reduce", "ts": 1, "args": {"Input Dims": [[4]], "Input type": ["float"]}}
TRACE = json.dumps({"distributedInfo": {"world_size": 2}, "traceEvents": [CALL]}, indent=1)
NVBENCH = json.dumps({"benchmarks": [{"name": "größe", "states": [{"is_skipped": True}]}]}, ensure_ascii=False)
READERS = {
    "a.yaml": (lambda path: read_document(path).data, "description: größe\nkind: python\n"),
    "a.csv": (read_points, "model,m\ngröße,1\n"),
    "a.jsonl": (read_points, '{"model": "größe"}\n'),
    "a.log": (lambda path: read_files([path]), text_log().replace("7box", "größe")),
    "nccl.json": (lambda path: read_files([path]), json_log().replace("box0", "größe")),
    "nvbench.json": (lambda path: read_files([path]), NVBENCH),
    "trace.json": (lambda path: is_trace(path) and read_trace(path).calls, TRACE),
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "utf-16 in gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return READERS[name][0](folder / name)


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", READERS)
def test_every_reader_takes_every_encoding(tmp_path, name, form):
    text = READERS[name][1]
    assert (clean := read(tmp_path, name, text)) and read(tmp_path, name, SAVED[form](text)) == clean


@pytest.mark.parametrize("name", [name for name, (_, text) in READERS.items() if "größe" in text])
def test_a_value_in_another_encoding_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match=r"gr\ufffd+e.* is not valid text in UTF-8 or UTF-16"):
        read(tmp_path, name, READERS[name][1].encode("cp1252"))


def test_stray_bytes_beside_a_logs_table_do_no_harm(tmp_path):
    assert read(tmp_path, "a.log", b"caf\xe9\n" + text_log().encode()) == read(tmp_path, "a.log", text_log())


@pytest.mark.parametrize("name", READERS)
def test_a_packed_file_that_is_cut_short_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match="damaged or cut short"):
        read(tmp_path, name, gzip.compress(READERS[name][1].encode())[:-9])


def padded(start, mebibytes, filler=b" "):
    return gzip.compress(start.encode()) + gzip.compress(filler * 2**20) * mebibytes


DEEP = "[" * 2000 + "]" * 2000
ROW = text_log().splitlines()[-4] + "\n"
TOO_MUCH = [
    ("a.yaml", lambda: padded("", 1), "limit of 512KiB"),
    ("a.yaml", lambda: "description: '" + "${" * 5000 + "a" + "}" * 5000 + "'", "24 levels"),
    ("a.jsonl", lambda: json.dumps({f"a{column}": 1 for column in range(101)}), "100 columns"),
    ("a.csv", lambda: padded("m\n", 16), "limit of 16MiB"),
    ("a.csv", lambda: "m\n" + "1\n" * 100_001, "100,000 rows"),
    ("a.csv", lambda: "m\n" + "1\n" * 1_000_000, "100,000 rows"),
    ("a.csv", lambda: "m\n" + f'"{[1] * 1000}"\n' * 1000, "1,000,000 values"),
    ("a.csv", lambda: "m\n" + "x" * 10_001, "10,000 characters"),
    ("a.csv", lambda: f'm\n"{DEEP}"', "no deeper"),
    ("a.jsonl", lambda: f'{{"m": {DEEP}}}', "24 levels"),
    ("a.jsonl", lambda: json.dumps({"m": [1] * 1_000_000}), "1,000,000 values"),
    ("a.log", lambda: padded("#", 128), "limit of 128MiB"),
    ("a.log", lambda: ROW * 20_001, "20,000 results"),
    ("nccl.json", lambda: f'{{"results": {DEEP}}}', "24 levels"),
    ("nvbench.json", lambda: json.dumps({"benchmarks": [1] * 2_000_000}), "2,000,000 values"),
    ("nvbench.json", lambda: json.dumps({"benchmarks": [{"name": "a", "states": [{}] * 20_001}]}), "20,000 results"),
    ("trace.json", lambda: f'{{"traceEvents": {DEEP}}}', "24 levels"),
    ("trace.json", lambda: f'{{"traceEvents": [{"1" * 5000}]}}', "1,000 digits"),
    ("trace.json", lambda: padded('{"traceEvents": ["', 17, b"x"), "16MiB in one event"),
]


@pytest.mark.parametrize(("name", "content", "message"), TOO_MUCH)
def test_a_file_past_a_limit_is_refused(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, name, content())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("tags.a=" + "x" * 2**17, "131,072 characters"),
        ("bench.copy" + ".a" * 100 + "=1", "24 levels"),
        (f"size={DEEP}", "24 levels"),
        ("k" * 300 + "=1", "250 characters"),
        ("size=" + "sort(" * 2000 + "1" + ")" * 2000, "24 levels"),
        (f"hydra.job.name={DEEP}", "24 levels"),
    ],
    ids=["length", "dots", "brackets", "name", "functions", "hydra"],
)
def test_an_override_past_a_limit_is_refused(word, message):
    with pytest.raises(ConfigError, match=message):
        config("bench=copy", word)


JSON = st.recursive(st.text('"\\[]{},é'), lambda inner: st.lists(inner, min_size=1), max_leaves=8)


def depth_of(value):
    return 1 + max(map(depth_of, value)) if isinstance(value, list) else 0


@given(JSON, st.integers(1, 7))
def test_nesting_is_measured_exactly_wherever_the_pieces_end(value, piece_length):
    def measure(levels):
        data, limits = ("[" * levels + json.dumps(value) + "]" * levels).encode(), JsonLimits("x")
        for start in range(0, len(data), piece_length):
            limits.add(data[start : start + piece_length])

    measure(MAX_DEPTH - depth_of(value))
    with pytest.raises(ConfigError, match="nests"):
        measure(MAX_DEPTH - depth_of(value) + 1)


def test_planning_reads_only_the_header_of_a_tensors_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        np.save(array := io.BytesIO(), np.ones((512, 512), "float32"))
        archive.writestr("w.npy", array.getvalue())
    content = bytearray((tmp_path / "w.npz").read_bytes())
    content[2**19] ^= 1  # reading the values would fail their checksum
    (tmp_path / "w.npz").write_bytes(content)
    assert form_in(f"{tmp_path}/w.npz")[0] == (512, 512)


@pytest.mark.parametrize("name", ["w.safetensors", "w.ckpt", "w.npz"])
def test_a_tensors_file_with_too_large_a_header_is_refused(tmp_path, name):
    if name == "w.safetensors":
        (tmp_path / name).write_bytes((2**25).to_bytes(8, "little") + b"{}".ljust(2**25))
    else:
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            members = {"w/data.pkl": bytes(2**25)} if name == "w.ckpt" else {f"{n:60000}": b"" for n in range(300)}
            for member, content in members.items():
                archive.writestr(member, content)
    with pytest.raises(BadValue, match="limit of 16MiB"):
        form_in(str(tmp_path / name))


@pytest.mark.parametrize("cut", [0, 500, 1002, 1003])
def test_a_long_key_is_refused_wherever_a_piece_ends(cut):
    def feed(text):
        limits = JsonLimits("t.json")
        limits.add(text[:cut])
        limits.add(text[cut:])

    feed(b'{"%s": [1], "name": "%s"}' % (b"k" * 999, b"v" * 5000))
    with pytest.raises(ConfigError, match="has a key of 1,000 characters"):
        feed(b'{"%s": [1]}' % (b"k" * 1000))


def test_control_characters_are_spelled_out_unless_they_are_kept():
    text = "µs\x1b[2J\x9b\u202e\t\n"
    assert printable(text) == "µs\\x1b[2J\\x9b\\u202e\\t\\n"
    assert printable(text, keep="\n") == "µs\\x1b[2J\\x9b\\u202e\\t\n"
