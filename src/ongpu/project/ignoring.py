"""The rules of .gitignore files, and of those that are written like them."""

import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ongpu.model.text import decode
from ongpu.sites import home


class Rules:
    """Of one file. Later ones win."""

    def __init__(self, folder: str, rules: list[tuple[str, bool]]) -> None:
        self._skip, self._rules = len(os.path.join(folder, "")), rules[::-1]
        # Most names match none, and one search tells that.
        self._any = re.compile("|".join(f"(?:{text})" for text, _ in rules), re.DOTALL)
        self._all_ignore = all(ignores for _, ignores in rules)

    def verdict(self, path: str) -> bool | None:
        if not self._any.search(name := path[self._skip :]):
            return None
        found = (ignores for text, ignores in self._rules if re.search(text, name, re.DOTALL))
        return self._all_ignore or next(found)


def read(folder: str, path: Path) -> list[Rules]:
    """None if it has no rule. Its patterns count from `folder`."""
    try:
        text = decode(path.read_bytes())
    except OSError:
        return []
    lines = [line for line in text.split("\n") if line.strip() and not line.startswith("#")]
    name = f"ignores/{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    if lines and (rules := home.cached(name)) is None:  # pathspec is slow to import
        home.cache(name, rules := _translated(lines))
    return [Rules(folder, rules)] if lines and rules else []


def is_ignored(path: str, files: Sequence[Rules]) -> bool:
    for rules in reversed(files):
        if (verdict := rules.verdict(path)) is not None:
            return verdict
    return False


def _translated(lines: list[str]) -> list[tuple[str, bool]]:
    from pathspec import GitIgnoreSpec

    rules = []
    for line in lines:
        with contextlib.suppress(ValueError, re.error):  # git too passes over what is no pattern
            for pattern in GitIgnoreSpec.from_lines([line]).patterns:
                if pattern.regex:
                    exact = _without_descendants(pattern.regex.pattern)
                    rules.append((exact, bool(pattern.include)))
    return rules


def _without_descendants(regex: str) -> str:
    """pathspec matches what lies under a match too. git judges each name alone, on its way down."""
    regex = regex.replace("(?:(?P<ps_d>/)|$)", "/?$").replace("(?P<ps_d>/)", "/$")
    return regex + "." * regex.endswith("/")
