"""Keeping the values of environment variables out of logs and messages."""

import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = "***"
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASS|KEY|PIN)(?![A-Z])", re.IGNORECASE)
# What shells, Python and JSON add to a value when they print it.
_QUOTING = r"""['"\\]"""


def mask(text: str, variables: Iterable[tuple[str, str]]) -> str:
    """`text` without the values of `variables`, or of this process's own tokens and passwords.

    A value after its own name becomes `***`. Elsewhere it becomes `***NAME***`, so that whoever set it
    can still read the message. A short value, like "1" or "error", is more likely a part of the message
    there, and stays unless its name says that it is a secret.
    """
    own = [pair for pair in os.environ.items() if _SECRET_NAME.search(pair[0]) and len(pair[1]) >= 16]
    for name, value in sorted([*variables, *own], key=lambda pair: len(pair[1]), reverse=True):
        if not (value := value.strip()):
            continue
        spelled, marker = _spellings(value), f"{MASK}{name}{MASK}"
        text = re.sub(rf"(\b{re.escape(name)}['\"]? ?[=:,] ?['\"]?){spelled}(?!\w)", rf"\1{MASK}", text)
        if len(value) >= 6:
            text = re.sub(spelled, marker, text)
        elif len(value) >= 4 and _SECRET_NAME.search(name):
            text = re.sub(rf"(?<!\w){spelled}(?!\w)", marker, text)
    return text


def _spellings(value: str) -> str:
    """A pattern for a value as it is, quoted, escaped, or in a URL."""
    forms = dict.fromkeys(
        [value, ascii(value)[1:-1], json.dumps(value)[1:-1], quote(value, "", errors="replace")]
    )
    bare = (re.sub(_QUOTING, "", form) for form in forms)
    quoted = (f"{_QUOTING}*".join(map(re.escape, form)) for form in bare if len(form) >= 4)
    return f"(?:{'|'.join(dict.fromkeys([*map(re.escape, forms), *quoted]))})"
