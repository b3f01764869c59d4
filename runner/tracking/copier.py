"""The process that talks to MLflow: a JSON request on each line of its input, and replies on its output."""

import gc
import json
import os
import sys
import time
from typing import Any

from runner.tracking.entry import Reply

_MAX_ERROR_WORDS = 60


def describe(error: BaseException) -> str:
    """MLflow wraps a network error in several layers of text, of which only the innermost helps."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and isinstance(cause.strerror, str) and cause.errno and not cause.filename:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, ImportError):
        return f"{error}. Install it with `pip install mlflow`"
    words = str(error).split()[:_MAX_ERROR_WORDS]  # whole words, since half a URI would escape redaction
    return " ".join(words) or type(error).__name__


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # MLflow prints links and hints

    def send(reply: Reply) -> None:
        print(json.dumps(reply), file=replies, flush=True)

    opening = json.loads(sys.stdin.readline())
    patience_s = opening.pop("patience_s")
    experiment = opening.pop("experiment")

    def progress(extra_s: float) -> None:
        send({"deadline": time.monotonic() + patience_s + extra_s})

    try:
        gc.disable()  # collections take a good part of the import's time, and find next to nothing
        from runner.tracking.store import Store

        if opening["artifacts"] and not opening["database"]:
            from sqlalchemy import Engine, event

            # A database server: creating its tables is one long call, but many statements.
            event.listen(Engine, "after_cursor_execute", lambda *_: progress(0))
        progress(0)
        store = Store(**opening, progress=progress)
        experiment_id = store.open_experiment(experiment)
        gc.freeze()
        gc.enable()
        send({"value": experiment_id})
        for line in sys.stdin:
            request: dict[str, Any] = json.loads(line)
            send({"value": getattr(store, request.pop("call"))(**request)})
    except Exception as error:
        send({"error": describe(error)})


if __name__ == "__main__":
    main()
    os._exit(0)  # everything is committed, and unloading MLflow takes half a second
