"""Nested records as one level of names and text."""

from collections.abc import Mapping
from typing import Any


def as_text(value: object) -> str:
    """A value as it would be typed in YAML."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for name, value in data.items():
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = as_text(value)
    return flat
