"""Reading users' files and values, and wording for messages."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from farm.errors import BadInput

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def read_bytes(path: Path, *, limit: int) -> bytes:
    """A user's file, of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise BadInput(f"{path}: is larger than the limit of {format_size(limit)} for this kind of file.")
    return data


def read_text(path: Path, *, limit: int) -> str:
    """A user's UTF-8 file, with or without a byte order mark, and with every line end as a line feed."""
    try:
        text = read_bytes(path, limit=limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise not_utf8(path) from None
    if "\0" in text:
        raise not_utf8(path)
    return re.sub(r"\r\n?", "\n", text)


def not_utf8(path: Path) -> BadInput:
    return BadInput(f"{path}: is not UTF-8 text. Open it in an editor and save it as UTF-8.")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return by_lower[found[0]] if found else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    known = sorted(map(one_line, choices))
    if match := nearest(word, known):
        return f'Did you mean "{match}"?'
    more = f" and {len(known) - 20} more" if len(known) > 20 else ""
    return f"Known: {', '.join(known[:20])}{more}." if known else "There are none."


def one_line(text: object) -> str:
    """A name from a graph or a store, with no character that would break the line of a message."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", "\ufffd", str(text))


def split_list(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """`"a, b"` or `["a", "b,c"]` as separate names, in order and without repeats."""
    items = [value] if isinstance(value, str) else value or ()
    return tuple(dict.fromkeys(part.strip() for item in items for part in item.split(",") if part.strip()))


def require_two_slashes(address: str) -> None:
    """`s3:/bucket`, as a slip or `pathlib` spells it, must not be taken for a folder of that name."""
    if slip := re.fullmatch(r"(s3|hf|https?):(?!//)[/\\]*(.*)", address.strip(), re.IGNORECASE):
        raise BadInput(f'"{address}" lacks a slash. Write it as text, like {slip[1].lower()}://{slip[2]}')


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def precision_title(precision: str, weights: str | None) -> str:
    return f"{precision} (weights: {weights})" if weights else precision


def parse_size(text: str) -> int:
    """Bytes from `4096`, `512M`, `12GiB` (powers of 1024) or `12GB` (powers of 1000)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(ib?|b)?", text.strip().lower())
    if not match:
        raise BadInput(f'"{text}" is not a size. Write it like 512MiB or 12GiB.')
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _UNITS[match[2]])


def require_unit(option: str, text: str | None, example: str) -> None:
    """For options that delete, where a small bare number is surely not meant as bytes or seconds."""
    if text and re.fullmatch(r"[\d.]{1,6}", text.strip()) and text.strip(" 0."):
        raise BadInput(f"{option} {text} has no unit. Write it like {text.strip()}{example}.")


def parse_percent(option: str, text: str) -> float:
    """A bare number is refused, as 0.1 could be a share or a percentage."""
    if not (match := re.fullmatch(r"\+?([0-9]{1,6}(?:\.[0-9]{1,3})?)\s*%", str(text).strip())):
        raise BadInput(f'{option} "{text}" is not a percentage. Write it like 10% or 2.5%.')
    return float(match[1])


def parse_duration(value: str | float) -> float:
    """Seconds from `90`, `90s`, `15m`, `24h` or `7d`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", str(value).strip().lower())
    if not match:
        raise BadInput(f'"{value}" is not a duration. Write it like 90s, 15m or 24h.')
    return float(match[1]) * _SECONDS[match[2]]
