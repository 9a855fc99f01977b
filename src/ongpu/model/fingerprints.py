"""Salted hashes of declared secrets, by which they are found in a text later."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator

import msgspec

SHORTEST = 4  # characters
_END = 10  # characters of a long secret, by which it is known in a line that was cut short


class Fingerprints(msgspec.Struct, frozen=True):
    """Of declared secrets: enough to know one in a text, and too little to tell what it is."""

    salt: str
    lines: tuple[tuple[int, str], ...]  # each one's length and hash
    ends: tuple[str, ...]


def _hash(salt: str, text: str, digits: int = 10) -> str:
    return hashlib.sha256((salt + text).encode(errors="replace")).hexdigest()[:digits]


def fingerprints(secrets: Iterable[str]) -> Fingerprints | None:
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    lines, salt = {line for line in lines if len(line) >= SHORTEST}, os.urandom(16).hex()
    ends = (end for x in lines if len(x) > 2 * _END for end in (x[:_END], x[-_END:]))
    hashes = sorted(((len(line), _hash(salt, line)) for line in lines), reverse=True)
    return (
        Fingerprints(salt, tuple(hashes), tuple(_hash(salt, x, 4) for x in ends)) if lines else None
    )


def has(prints: Fingerprints | None, secret: str) -> bool:
    lines = [line for line in map(str.strip, secret.splitlines()) if len(line) >= SHORTEST]
    return bool(
        prints and lines and all((len(x), _hash(prints.salt, x)) in prints.lines for x in lines)
    )


def places(line: str, prints: Fingerprints) -> Iterator[tuple[int, int]]:
    """Where each of them starts and ends in the line."""
    for length in {length for length, _ in prints.lines}:
        for at in range(len(line) - length + 1):
            end = at + length
            if (length, _hash(prints.salt, line[at:end])) in prints.lines:
                # A short one may by chance be part of a word or a number.
                beside = line[at - 1 : at].replace(".", "0") + line[end : end + 1]
                if length >= 8 or not any(map(str.isalnum, beside)):
                    yield at, end
    for cut in re.finditer(r"(\S{0,500}) \.\.\. (?=(\S*))", line) if " ... " in line else ():
        for side in (1, 2):
            starts = range(cut.start(side), cut.end(side) - _END + 1)
            for at in (
                x for x in starts if _hash(prints.salt, line[x : x + _END], 4) in prints.ends
            ):
                yield (at, cut.end(1)) if side == 1 else (cut.start(2), at + _END)
