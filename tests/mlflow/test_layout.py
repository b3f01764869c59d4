import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.schema import Mlflow
from runner.errors import ConfigError
from runner.mlflow.address import quiet_environment, resolve, settings_of
from runner.mlflow.figures import figures_of
from runner.mlflow.layout import build_entry
from runner.mlflow.schema import safe_key
from runner.results.series import gather_series
from tests.folders import all_reduce, make_run, result


def entry(tmp_path, results, **info):
    run = make_run(tmp_path, results, **info)
    (figures,) = figures_of(run, gather_series(run.results))
    return build_entry(figures, "", None)


@pytest.mark.parametrize(
    ("results", "statuses"),
    [
        (all_reduce(), ("FINISHED", "ok")),
        (all_reduce()[:2], ("KILLED", "interrupted")),
        (all_reduce()[:2] + all_reduce(status="timeout")[2:3], ("FAILED", "timeout")),
        (all_reduce(status="skipped"), ("KILLED", "skipped")),
    ],
)
def test_statuses(tmp_path, results, statuses):
    logged = entry(tmp_path, results)
    assert (logged["status"], logged["tags"]["kernrig.status"]) == statuses


def test_a_variants_own_settings_are_its_params_and_an_axis_beats_a_setting(tmp_path):
    variant = {"measure": {"cache": "auto", "batch": 4}, "env": {"NCCL_ALGO": ["Ring", "Tree"], "HF_TOKEN": "x"}}
    config = {"bench": {"kernel": {"measure": {"batch": 1}, "variants": {"b": variant}}}, "tags": {"kernrig.run": "x"}}
    axes = {"variant": "b", "measure.cache": "cold", "NCCL_ALGO": "Ring", "kind": "dense"}
    logged = entry(tmp_path, [result(axes=axes)], config=config)
    expected = {"measure.batch": "4", "measure.cache": "cold", "NCCL_ALGO": "Ring", "env.HF_TOKEN": "<redacted>"}
    assert logged["params"].items() >= (expected | {"kind": "python", "axis.kind": "dense"}).items()
    assert "env.NCCL_ALGO" not in logged["params"]
    assert logged["tags"]["kernrig.run"] != "x"


def test_a_profiled_time_is_never_a_best_time(tmp_path):
    logged = entry(
        tmp_path, [result(time_us=None, metrics={"profiled_time_us": 5})], config={"profile": {"mode": "ncu"}}
    )
    assert logged["metrics"] == [("profiled_time_us", 5, 0), ("single/profiled_time_us", 5, 0)]
    assert (logged["tags"]["kernrig.profile"], logged["tags"]["kernrig.cupti"]) == ("ncu", "off")


def test_each_figure_in_the_table_says_where_it_was_measured(tmp_path):
    tags = entry(tmp_path, all_reduce())["tags"]
    places = [tags[name] for name in ("best.time_us.at", "best.busbw_gb_s.at", "last.at")]
    assert places == ["size=1KiB", "size=64KiB", "size=64KiB"]


def test_a_failed_series_has_the_end_of_its_logs_without_secrets(tmp_path):
    files = ["logs/a.rank0.log", "logs/a.rank1.log", "logs/lost.log"]
    run = make_run(tmp_path, [result(status="crashed", reason="rank 1\ndied", files=files, culprits=[1])])
    (run.path / "logs").mkdir(exist_ok=True)
    (run.path / files[0]).write_text("first\n" + "filler\n" * 200_000 + "last\n")
    (run.path / files[1]).write_text("fetching https://me:hunter2@host/x\n")
    logged = build_entry(figures_of(run, gather_series(run.results))[0], "", None)
    logs = {name: text for name, text in logged["texts"].items() if name.startswith("logs/")}
    assert list(logs) == ["logs/rank1.a.log", "logs/rank0.a.log"]
    culprits, long = logs.values()
    assert "fetching" in culprits and "hunter2" not in culprits
    assert long.startswith("[The first ") and long.endswith("filler\nlast\n")
    assert logged["tags"]["kernrig.reason"] == "rank 1 died"


def test_no_secret_is_in_a_name_a_tag_or_a_param(tmp_path):
    url = "https://me:hunter2@host/x"
    reason = f"{'a' * 380} {url}"  # cut at 400 characters, it would no longer look like a URL with a password
    logged = entry(tmp_path, [result(axes={"source": url}, status="error", reason=reason)])
    assert logged["params"]["source"] == "https://me:<redacted>@host/x"
    assert "hunter" not in str([logged["name"], logged["tags"], logged["params"]])


@given(st.text(max_size=300) | st.text("./a ", max_size=5))
def test_mlflow_accepts_every_key(name):
    from mlflow.utils.validation import _validate_param

    assert _validate_param(safe_key(name), "1").key == safe_key(name)


def test_keys_that_had_to_change_stay_distinct():
    assert len({safe_key(name) for name in ("a%", "a=", "a_")}) == 3


def test_arguments_beat_the_environment_which_beats_the_default(tmp_path, monkeypatch):
    assert resolve(Mlflow(), tmp_path).database == tmp_path / "mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://a")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "nightly")
    assert (resolve(Mlflow(), tmp_path).uri, resolve(Mlflow(), tmp_path).experiment) == ("http://a", "nightly")
    assert resolve(Mlflow(uri="http://b"), tmp_path).uri == "http://b"


@pytest.mark.parametrize(
    ("uri", "name", "path"),
    [("databricks", None, "/Shared/kernrig"), ("databricks://lab", "a", "/Shared/a"), ("databricks", "/b/a", "/b/a")],
)
def test_databricks_gets_an_absolute_path(tmp_path, uri, name, path):
    assert resolve(Mlflow(uri=uri, experiment=name), tmp_path).experiment == path


def test_a_password_is_hidden_also_outside_its_uri(tmp_path):
    address = resolve(Mlflow(uri="https://me:s3/cr@t@host/path"), tmp_path)
    assert address.server == "https://host/path"
    assert "s3" not in address.redact(f"{address.uri} has the port 's3'")
    assert str(resolve(Mlflow(uri="me:pw@host:5000"), tmp_path)) == "me:<redacted>@host:5000"
    assert str(resolve(Mlflow(uri="sqlite:////me@work/a.db"), tmp_path)) == "sqlite:////me@work/a.db"


def test_a_redacted_uri_is_only_completed_for_the_same_server(tmp_path, monkeypatch):
    run = make_run(tmp_path, [], config={"mlflow": {"uri": "http://me:<redacted>@a", "experiment": "e"}})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:pw@b")
    with pytest.raises(ConfigError, match="credentials are not stored"):
        settings_of(run, Mlflow())
    assert settings_of(run, Mlflow(uri="http://c")) == Mlflow(uri="http://c", experiment="e")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:pw@a/")
    assert settings_of(run, Mlflow()).uri == "http://me:pw@a/"


def test_telemetry_is_off_unless_the_user_turns_it_on(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    assert quiet_environment()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    assert quiet_environment()["MLFLOW_DISABLE_TELEMETRY"] == "false"
