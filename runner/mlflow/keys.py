"""Names and values that MLflow accepts. It refuses a whole batch for one bad key."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache

from runner.redaction import redact_text

_MAX_KEY = 240
MAX_VALUE = 5000  # of a tag, on older servers


def short_hash(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:24]


@lru_cache(maxsize=4096)
def safe_key(name: str) -> str:
    """A name that has to change gets a suffix, to stay distinct."""
    key = re.sub(r"[^\w.\-: ]", "_", name)[:_MAX_KEY]
    if key == name and name.strip(".") and not name.startswith(".."):
        return name
    return f"{key.strip('.')}_{short_hash([name])[:4]}"


def safe_value(text: str) -> str:
    """Every tag, param and name passes here. Secrets go before the cut, which could leave half of one."""
    return redact_text(text).replace("\0", "\\0").encode(errors="replace").decode()[:MAX_VALUE]


def safe_pairs(pairs: dict[str, str]) -> dict[str, str]:
    return {safe_key(name): safe_value(value) for name, value in pairs.items()}
