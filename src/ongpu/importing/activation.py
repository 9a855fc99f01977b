"""Work out which environment a script activates, from lines that only make sense together."""

import re

_PATH = r"""["']?([^\s|&<>*?]+?)["']?"""
# Each makes `conda` known, and may say where it is installed.
_HOOKS = (
    rf"(?:source|\.) +{_PATH}/etc/profile\.d/(?:conda|mamba|micromamba)\.sh[\"']?",
    rf"eval +[\"'$(`]+{_PATH}/(?:conda)?bin/(?:conda|mamba)[\"']? +[\"']?shell\b.*hook.*",
    r"(?:source|\.) +.*/(?:conda|mamba|micromamba)\.sh[\"']?()",
    r"eval .*(?:conda|mamba|MAMBA).*shell.*hook.*()",
)
_BY_ITS_SCRIPT = rf"(?:source|\.) +{_PATH}/bin/activate[\"']?(?: +{_PATH})?"
_BY_NAME = (
    r"(?:(?:\S*/)?(?:conda|mamba|micromamba)|source|\.) +activate"
    rf"(?: +(?:-p|--prefix|-n|--name|--no-stack))*(?:[ =]+{_PATH})?"
)
_IN_ORDER = [_BY_ITS_SCRIPT, _BY_NAME]
_ONLY_A_SHELL_KNOWS = re.compile(r"[`(]|\$\{?(?!(?:HOME|USER|SCRATCH|WORK)\b)\w")


def is_activation(line: str) -> bool:
    return any(re.fullmatch(pattern, line) for pattern in (*_HOOKS, _BY_ITS_SCRIPT, _BY_NAME))


def environment_of(lines: list[str]) -> str | None:
    """Return the value for `use`, or None if there is none or only a shell could tell."""
    kinds = [pattern for line in lines for pattern in _IN_ORDER if re.fullmatch(pattern, line)]
    if kinds not in ([], [_BY_ITS_SCRIPT], [_BY_NAME], _IN_ORDER):  # one on top of another
        return None
    root: str | None = None
    chosen: str | None = None
    for line in lines:
        hooks = (re.fullmatch(pattern, line) for pattern in _HOOKS)
        if hook := next(filter(None, hooks), None):
            if hook[1] and not _ONLY_A_SHELL_KNOWS.search(hook[1]):
                root = hook[1]
            if root and line.startswith("eval"):  # this hook activates `base` too
                chosen = chosen or root
        elif script := re.fullmatch(_BY_ITS_SCRIPT, line):
            root = re.sub(r"/envs/[^/]+$", "", script[1])
            chosen = _named(script[2], root) if script[2] else script[1]
        elif named := re.fullmatch(_BY_NAME, line):
            chosen = _named(named[1] or "base", root)
    return None if not chosen or _ONLY_A_SHELL_KNOWS.search(chosen) else chosen


def _named(name: str, root: str | None) -> str | None:
    if "/" in name:
        return name
    if not root or _ONLY_A_SHELL_KNOWS.search(root):
        return None if name == "base" else name
    return root if name == "base" else f"{root}/envs/{name}"
