"""What a server's error means: a refusal, or a failure that may pass."""

import re

from runner.mlflow.schema import StoreSpec

# MLflow's client keeps the status only in its text: of a request, of one that it has retried, and of an artifact's.
_STATUS = re.compile(r"failed with error code (\d{3})|too many (\d{3}) error responses|(\d{3}) (?:Client|Server) Error")
_BY_CODE = {"UNAUTHENTICATED": 401, "CUSTOMER_UNAUTHORIZED": 401, "PERMISSION_DENIED": 403}
_BY_CODE |= {"REQUEST_LIMIT_EXCEEDED": 429, "TEMPORARILY_UNAVAILABLE": 503}
_BUSY = (408, 429, 502, 503, 504)
_LOST = re.compile(r"Connection (?:aborted|broken|refused|reset)")


def status_of(error: BaseException) -> int | None:
    if match := _STATUS.search(str(error)):
        return int(match[match.lastindex or 0])
    return _BY_CODE.get(getattr(error, "error_code", ""))


def is_from_server(error: BaseException) -> bool:
    """Whether a server has refused a request or could not take it, which says nothing of what was asked for."""
    return status_of(error) in (401, 403) or may_pass(error, has_answered=True)


def may_pass(error: BaseException, has_answered: bool) -> bool:
    """Whether a server is busy or restarting. One that has never answered is more likely down, or misspelt."""
    return status_of(error) in _BUSY or (has_answered and bool(_LOST.search(str(error))))


def explain(error: BaseException, spec: StoreSpec, permission: str) -> str | None:
    """Say what a server's status means and how to mend it. `permission` is the one that the command needs."""
    status = status_of(error)
    experiment = f"the experiment {spec['experiment'] or spec['experiment_id']!r}"
    if status == 401:
        return (
            f"{experiment} needs credentials, and they are missing or wrong (401). "
            "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
        )
    if status == 403 and "Host header" in str(error):
        return f"{experiment} is not served under this host name (403). Add that to the server's --allowed-hosts"
    if status == 403:
        return (
            f"this user lacks a permission on {experiment} (403). "
            f"Ask its owner for {permission}, or choose another with mlflow.experiment="
        )
    return f"the status {status}" if status in _BUSY else None
