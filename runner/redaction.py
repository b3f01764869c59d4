"""Keeping secrets out of everything that is stored or printed."""

import os
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"(?:^|[_.-])(?:\w*token|\w*secret|\w*passw(?:or)?d|pass|passphrase|credentials?|auth|cookie|\w*apikey"
    r"|(?:api|access|private|secret|license|account)_?key)(?:$|[_.-])|_key$",
    re.IGNORECASE,
)
_USER_INFO = re.compile(r"(://)([^\s/:@]*:)?(?:(?(2)[^\s]*|[^\s/@]+))@")
_QUERY_VALUE = re.compile(r"([?&;]([\w.-]+)=)[^\s&;'\"]+")
_MIN_SECRET_LENGTH = 8  # shorter values, such as "1" or "true", would match innocent text
_known: set[str] = set()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def remember(variables: Mapping[str, object]) -> None:
    """Note the secret-named values, so that they are also hidden where they turn up under another name."""
    for name, value in variables.items():
        is_place = name.upper().endswith(("_PATH", "_FILE", "_DIR", "_SOCK"))  # where a secret is kept is none
        if isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH and is_secret_name(name) and not is_place:
            _known.add(value)


def redact_text(text: str) -> str:
    """Hide credentials in URIs, and the values of secret-named variables."""
    if "://" in text:
        text = _USER_INFO.sub(lambda match: f"{match[1]}{match[2] or ''}{REDACTED}@", text)
        text = _QUERY_VALUE.sub(lambda match: match[1] + REDACTED if is_secret_name(match[2]) else match[0], text)
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def redact_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Environment variables or tags, where the name tells whether the value is a secret."""
    return {
        name: REDACTED if value is not None and is_secret_name(name) else redact(value)
        for name, value in variables.items()
    }


def redact(data: Any) -> Any:
    """A copy of JSON data that is safe to store. Names count under `env` and `tags`; an axis may be `token`."""
    if isinstance(data, Mapping):
        return {
            key: redact_variables(value) if key in ("env", "tags") and isinstance(value, Mapping) else redact(value)
            for key, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [redact(item) for item in data]
    return redact_text(data) if isinstance(data, str) else data


def redact_argument(argument: str) -> str:
    """One word of a command line. It may hold several overrides, as a side of `ab` does."""

    def hide(match: re.Match[str]) -> str:
        return match[1] + match[2] + REDACTED if is_secret_name(match[1]) else match[0]

    hidden = re.sub(r"((?:env|tags)\.[\w.-]+)(=)(?:(?!\s+[\w./]+=).)*", hide, argument)
    if re.search(r"\b(?:env|tags)=\{", argument):
        hidden = re.sub(r"([\w.-]+)(:\s*)[^,}]+", hide, hidden)
    return redact_text(hidden)


remember(os.environ)
