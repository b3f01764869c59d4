"""The process that talks to MLflow: a JSON request on each line of its input, and replies on its output."""

import gc
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from runner.mlflow.entry import Opening, Reply

_MAX_ERROR_WORDS = 60
_BLOCK_BYTES = 8192


def describe(error: BaseException) -> str:
    """MLflow wraps a network error in several layers of text, of which only the innermost helps."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and isinstance(cause.strerror, str) and cause.errno and not cause.filename:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, ImportError):
        return f"{error}. Install it, or go without MLflow: mlflow.enabled=false"
    words = str(error).split()[:_MAX_ERROR_WORDS]  # whole words, since half a URI would escape redaction
    return " ".join(words) or type(error).__name__


def _report_long_calls(progress: Callable[[], None], database_server: bool) -> None:
    """Uploading a trace and creating a database's tables are one call each, but show life all along."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "http.client.send" and isinstance(arguments[1], bytes) and len(arguments[1]) >= _BLOCK_BYTES:
            progress()

    sys.addaudithook(on_event)
    if database_server:
        from sqlalchemy import Engine, event

        event.listen(Engine, "after_cursor_execute", lambda *_: progress())


def _leave_with_reader(descriptor: int) -> None:
    """If the supervisor is killed, a request that hangs must not keep this process alive for minutes."""
    poller = select.poll()
    poller.register(descriptor, select.POLLERR)
    poller.poll()
    os._exit(1)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MLflow prints links and hints
    threading.Thread(target=_leave_with_reader, args=(replies.fileno(),), daemon=True).start()

    def send(reply: Reply) -> None:
        replies.write(json.dumps(reply).encode() + b"\n")
        replies.flush()

    opening: Opening = json.loads(sys.stdin.readline())

    def progress() -> None:
        send({"deadline": time.monotonic() + opening["patience_s"]})

    try:
        gc.disable()  # collections take a good part of the import's time, and find next to nothing
        from runner.mlflow.store import Store

        _report_long_calls(progress, bool(opening["artifacts"] and not opening["database"]))
        store = Store(opening, progress)
        gc.freeze()
        gc.enable()
        send({"value": store.experiment.id})
        for line in sys.stdin:
            request: dict[str, Any] = json.loads(line)
            send({"value": getattr(store, request.pop("call"))(**request)})
    except Exception as error:
        send({"error": describe(error)})


if __name__ == "__main__":
    main()
    os._exit(0)  # everything is committed, and unloading MLflow takes half a second
