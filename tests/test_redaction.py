import pytest

from runner.redaction import is_secret_name, redact, redact_argument, redact_text


@pytest.mark.parametrize("name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "db_password", "WANDB_API_KEY", "NCCL_AUTH"])
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize("name", ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "NCCL_IB_PKEY", "author", "NCCL_ALGO"])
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
