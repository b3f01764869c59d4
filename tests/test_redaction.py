import json
import os
import shlex
import tracemalloc
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner import redaction
from runner.errors import ConfigError, shorten
from runner.framing import MAX_OUTPUT_BYTES, CappedText
from runner.redaction import is_secret_name, redact, redact_argument, redact_command_line, redact_text, remember
from runner.report.formats import FORMATS, render
from runner.results.folder import open_run
from tests.folders import make_run, result


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", [])


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "db_password",
        "WANDB_API_KEY",
        "NCCL_AUTH",
        "GITHUB_PAT",
        "AUTHORIZATION",
        "MYSQL_PWD",
        "WANDB_KEY",
        "COSMOS_PRIMARY_KEY",
        "CACHE_ACCESS_KEY",
        "SECRET_CACHE_KEY",
    ],
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        *["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "NCCL_IB_PKEY", "author", "NCCL_ALGO", "PATH", "PWD", "OLDPWD"],
        *["PATTERN", "CACHE_KEY", "sort_key", "BUILDKITE_STEP_KEY", "SSH_PUBLIC_KEY"],
    ],
)
def test_other_names(name):
    assert not is_secret_name(name)


def test_credentials_in_uris():
    assert redact_text("http://me:p@ss/w@host/x?token=abc&y=1") == "http://me:<redacted>@host/x?token=<redacted>&y=1"
    assert redact_text("http://host:5000/a") == "http://host:5000/a"


def test_arguments_and_configs():
    assert redact_argument("a.yaml env.MY_TOKEN=s3 n=1") == "a.yaml env.MY_TOKEN=<redacted> n=1"
    assert redact({"env": {"MY_TOKEN": "s3"}, "axes": {"token": 3}}) == {
        "env": {"MY_TOKEN": "<redacted>"},
        "axes": {"token": 3},
    }


SECRETS = st.builds("swordfish{}swordfish".format, st.text("\\'\"\n\r\t %&<>/+=é€😀ab", max_size=6))
PRINTERS = [
    str,
    repr,
    ascii,
    json.dumps,
    quote,
    quote_plus,
    shlex.quote,
    lambda secret: repr(os.fsencode(secret)),
    lambda secret: repr(f'said "{secret}"'),
    lambda secret: str(KeyError(secret)),
    lambda secret: shorten("x" * 45 + secret),
    lambda secret: str(ConfigError(secret)),
    lambda secret: secret.splitlines()[-1],
]


@given(SECRETS)
def test_a_secret_is_hidden_however_it_is_printed(secret):
    redaction._known.clear()
    remember({"A_TOKEN": secret})
    for printer in PRINTERS:
        shown = redact_text(printer(secret))
        assert "sword" not in shown and redact_text(shown) == shown


@given(SECRETS, st.lists(st.integers(0, 60)), st.sampled_from([0, MAX_OUTPUT_BYTES - 12]), st.integers(0, 20))
def test_a_secret_is_hidden_wherever_a_stream_is_cut(secret, cuts, before, after):
    redaction._known.clear()
    remember({"A_TOKEN": (secret := secret.replace(" ", "").replace("\t", ""))})
    pieces, data = [], f"it is {secret} ".encode()
    stream = CappedText(pieces.append)
    stream.feed(b"\n" * before)
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        stream.feed(data[start:end])
    stream.feed(b"\n" * (2**14 - after))
    stream.flush()
    assert "sword" not in "".join(pieces) and "fish" not in "".join(pieces)
    assert before or "it is <redacted>" in "".join(pieces)


@pytest.mark.parametrize(
    "text",
    [
        "https://b.example.invalid/o?X-Amz-Credential=swordfish&X-Amz-Signature=swordfish&X-Amz-Expires=60",
        "https://a.example.invalid/o?sv=2024&sig=swordfish%3D",
        "Max retries exceeded with url: /v1/models?key=swordfish (Caused by",
        "{'Authorization': 'Bearer swordfish'}",
    ],
)
def test_what_signs_a_request_is_hidden_without_being_known(text):
    assert redact_text(text) == text.replace("swordfish%3D", "swordfish").replace("swordfish", "<redacted>")


@pytest.mark.parametrize(
    "build",
    [
        "A_TOKEN=swordfish make",
        "export A_TOKEN='swordfish'; make",
        "sh -c 'A_TOKEN=swordfish make' && B_SECRET=swordfish make",
        "tool --password swordfish --jobs 4",
        'curl -H "PRIVATE-TOKEN: swordfish" -u bob:swordfish && docker run -u 1000:1000 image',
        "make CFLAGS=-O3 ARGS=--api-key=swordfish",
        "curl -sSLu bob:swordfish && make",
        "cmake -DAPI_TOKEN:STRING=swordfish -DCMAKE_BUILD_TYPE:STRING=Release",
        "mkdir -p build && docker login -u bob -p swordfish && mkdir -p build",
        "gh auth login && aws configure set aws_secret_access_key swordfish",
        """curl -d '{"user": "bob", "password": "swordfish"}'""",
        "curl -H 'Authorization: token swordfish' https://me:swordfish@example.invalid",
    ],
)
def test_a_builds_command_is_recorded_without_its_secrets(build):
    hidden = build.replace("swordfish", "<redacted>")
    assert redact_command_line(["pass=forward", "--build", build]) == ["pass=forward", "--build", hidden]
    assert redact_text("swordfish") == "<redacted>"


HOLDERS = [
    "host=db user=a password={} port=1",
    "Server=db;Pwd={};Database=a",
    "AccountName=a;AccountKey={};EndpointSuffix=b",
    "--jobs 4 --hf-token {}",
    '{{"user": "a", "client_secret": "{}"}}',
]


@given(st.sampled_from(HOLDERS), st.text("abcXYZ019+/_", min_size=1, max_size=20))
def test_a_credential_inside_a_variables_value_is_a_secret(holder, secret):
    redaction._known.clear()
    value, hidden = holder.format(secret := f"Q{secret}"), holder.format("<redacted>")
    assert redact({"env": {"CONN": value}}) == {"env": {"CONN": hidden}}
    assert redact_argument(f"env.CONN={value}") == f"env.CONN={hidden}"
    remember({"CONN": value})
    assert len(secret) < 8 or redact_text(f"refused {secret}") == "refused <redacted>"


@pytest.mark.parametrize(
    "value",
    [
        "auth: all_reduce is faster",
        "token: all_reduce",
        "pass=all_reduce",
        "--max-tokens 1 --sort-key all_reduce",
    ],
)
def test_prose_and_options_in_a_variable_are_no_secrets(value):
    remember({"MESSAGE": value})
    assert redact({"env": {"MESSAGE": value}}) == {"env": {"MESSAGE": value}}


def test_a_secret_that_is_already_in_a_run_reaches_no_report(tmp_path):
    run = make_run(
        tmp_path, [result(), result("b", status="error", reason="FILL", candidate=True)], command=["--build", "FILL"]
    )
    for name, text in (("results.jsonl", "http://h/?sig=swordfish"), ("run.json", "A_TOKEN=swordfish make")):
        (run.path / name).write_text((run.path / name).read_text().replace("FILL", text))
    assert [name for name in FORMATS if "swordfish" in render([open_run(run.path)], name)] == []


def test_a_word_that_a_variable_holds_by_chance_does_not_rename_a_case(tmp_path):
    remember({"A_KEY": "attention"})
    assert [one.case for one in make_run(tmp_path, [result("attention", {"n": 1})]).results] == ["attention[n=1]"]


def test_values_of_an_axis_that_differ_only_in_a_secret_stay_two_cases(measure, kernrig):
    urls = [f"https://example.invalid/x?sig=swordfish{number}" for number in range(2)]
    kernrig.write("f.py", "def f(url): assert 'sword' + 'fish' in url")
    kernrig.write("b.yaml", f"{{kind: python, call: 'f.py:f', axes: {{url: {urls}}}, args: [url]}}")
    assert [one.case for one in measure("b.yaml").results] == ["b[url=<redacted>0]", "b[url=<redacted>1]"]
    files = [path for path in kernrig.latest.rglob("*") if path.is_file()]
    assert [path for path in files if b"swordfish" in path.read_bytes() + bytes(path)] == []


def test_a_profiler_is_started_without_the_secrets_that_its_worker_has(kernrig):
    kernrig.write(
        "f.py",
        """
        import os
        def f():
            assert os.environ["A_TOKEN"] == "swordfish" and b"A_TOKEN" not in open("/proc/self/environ", "rb").read()
        """,
    )
    kernrig.write("b.yaml", "{kind: python, call: 'f.py:f'}")
    assert kernrig.quick("b.yaml", "profile=external", env={"A_TOKEN": "swordfish"})[0]["status"] == "ok"


def test_a_variants_secret_is_hidden_in_what_its_worker_prints(measure, kernrig):
    kernrig.write("f.py", "import os\ndef f(): print(os.environ['A_TOKEN'])")
    kernrig.write("b.yaml", "{kind: python, call: 'f.py:f', variants: {one: {env: {A_TOKEN: swordfish}}}}")
    (log,) = measure("b.yaml").path.glob("logs/*")
    assert set(log.read_text().split()) == {"<redacted>"}


@pytest.mark.dynamo
def test_a_secret_in_the_name_of_a_traced_range_is_not_stored(measure, kernrig):
    kernrig.write(
        "f.py", "import os, torch\ndef f():\n    with torch.profiler.record_function(os.environ['MY_URL']): pass"
    )
    kernrig.write("b.yaml", "{kind: python, call: 'f.py:f', trace: 2}")
    finished = measure("b.yaml", "env.MY_URL=db://me:swordfish@h")
    assert "db://me:<redacted>@h" in finished.results[0].trace.ops
    assert [path for path in finished.path.rglob("*") if path.is_file() and b"swordfish" in path.read_bytes()] == []


def test_a_trace_is_redacted_without_being_held_in_memory(tmp_path):
    remember({"A_TOKEN": "swordfish"})
    trace, event = tmp_path / "trace.json", b'{"name": "load swordfish", "other": "\xff' + b"x" * 1000 + b'"},\r\n'
    trace.write_bytes(event * 40_000)
    tracemalloc.start()
    try:
        redaction.redact_json_file(trace)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < trace.stat().st_size / 4
    assert trace.read_bytes() == event.replace(b"swordfish", b"<redacted>") * 40_000
    assert list(tmp_path.iterdir()) == [trace]


@given(st.sampled_from(["00000000", "Input Dims", "1790857026", '000, "name']), st.sampled_from([None, 1]))
def test_a_trace_keeps_its_keys_and_numbers_whatever_the_secrets_are(tmp_path, secret, indent):
    redaction._known.clear()
    remember({"A_TOKEN": secret})
    event = {"ts": 1790857026000000000, "name": f'say "{secret}": now', "args": {"Input Dims": [[100000000]]}}
    (trace := tmp_path / "trace.json").write_text(json.dumps(event, indent=indent))
    redaction.redact_json_file(trace)
    assert json.loads(trace.read_text()) == event | {"name": 'say "<redacted>": now'}


@pytest.mark.dynamo
def test_import_names_the_secret_that_hid_a_collective(measure, kernrig):
    finished = measure("bench=all_reduce", "size=1KiB", "world_size=2", "trace=2", "env.A_KEY=all_reduce")
    with pytest.raises(ConfigError, match=r"gloo:<redacted>.*named like a secret"):
        runner.run("import", next(finished.path.glob("traces/*rank0*")))


def test_resume_never_puts_one_value_of_a_secret_in_anothers_place(measure, kernrig):
    kernrig.write("f.py", "def f(): raise ValueError")
    kernrig.write("b.yaml", "{kind: python, call: 'f.py:f'}")
    sweep = measure("-m", "b.yaml", "env.MY_URL=db://me:swordfish@fast,db://me:swordfish@slow", code=1)
    with pytest.raises(ConfigError, match="differs between the jobs"):
        runner.run("resume", "--failed", "env.MY_URL=db://me:swordfish@fast")
    with pytest.raises(ConfigError, match="was db://me:<redacted>@slow, and is now db://me:<redacted>@fast"):
        runner.run("resume", sweep.path / "1", "--failed", "env.MY_URL=db://me:swordfish@fast")
    assert runner.run("resume", sweep.path / "1", "--failed", "env.MY_URL=db://me:renewed@slow").exit_code == 1

    variants = "{one: {env: {A_KEY: one}}, two: {env: {A_KEY: two}}}"
    kernrig.write("b.yaml", f"{{kind: python, call: 'f.py:f', variants: {variants}}}")
    measure("b.yaml", code=1)
    with pytest.raises(ConfigError, match="several values in one job"):
        runner.run("resume", "--failed", "env.A_KEY=one")


def test_a_config_that_cannot_be_stored_whole_is_told_at_once(measure, kernrig, capsys):
    remember({"A_KEY": "timestamp"})
    kernrig.write("f.py", "def timestamp(): pass")
    kernrig.write("b.yaml", "{kind: python, call: 'f.py:timestamp'}")
    measure("b.yaml")
    assert "cannot be resumed or repeated: bench.b.call is stored as <redacted>" in capsys.readouterr().err
