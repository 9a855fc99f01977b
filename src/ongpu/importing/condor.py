"""An HTCondor submit file, read as condor_submit reads it."""

import ast
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

from ongpu.importing.imported import Imported
from ongpu.model.findings import nearest, refuse

_OURS = """
    log output error stream_output stream_error should_transfer_files when_to_transfer_output
    transfer_executable transfer_output_files notification batch_name
"""
_LOST = "input initialdir transfer_input_files transfer_output_remaps getenv max_retries"
_LOST += " periodic_remove periodic_release on_exit_remove"
_KNOWN = """
    executable arguments environment requirements request_cpus request_memory request_gpus
    request_disk require_gpus universe accounting_group notify_user
"""
_SPELLINGS = {"requestcpus": "request_cpus", "requestmemory": "request_memory", "args": "arguments"}
_SPELLINGS |= {"requestgpus": "request_gpus", "requestdisk": "request_disk", "env": "environment"}
_OF_THE_JOB = {"process": "0", "procid": "0", "step": "0", "row": "0", "node": "0", "dollar": "$"}
_OF_THE_JOB |= {"cluster": "{run_id}", "clusterid": "{run_id}"}
MOST_EXPANDED = 200_000  # characters, of all macros together
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def read(text: str, found: Imported) -> None:
    file = _File(found)
    file.parse(text)
    found.nodes = file.number("machine_count") or 1
    found.gpus, found.cpus = file.number("request_gpus"), file.number("request_cpus")
    found.memory_mb, found.account = (
        file.number("request_memory", sized=True),
        file.take("accounting_group"),
    )
    if found.gpus is None:
        found.put("resources", "gpus", value=0)
    if memory := file.number("gpus_minimum_memory", sized=True):
        found.put("resources", "gpu_memory", value=f"{memory}M")
    seconds = _evaluate(file.expand(file.values.get("+maxruntime", "")))
    found.time_s = file.number("allowed_execute_duration") or (
        math.ceil(seconds) if seconds else None
    )
    if program := file.take("executable"):
        program = program if "/" in program or program.endswith((".py", ".sh")) else f"./{program}"
        found.command = [program, *_words(file.take("arguments") or "")]
    else:
        found.leave("", "it has no executable; put a command in the job file", matters=True)
    variables = file.take("environment") or ""
    for pair in (
        _words(variables) if variables.startswith('"') else filter(None, variables.split(";"))
    ):
        found.put(
            "environment", "variables", pair.partition("=")[0].strip(), value=pair.partition("=")[2]
        )
    for key, at in (
        ("requirements", ("resources", "constraint")),
        ("docker_image", ("environment", "image")),
        ("container_image", ("environment", "image")),
        ("notify_user", ("notify",)),
    ):
        if value := file.take(key):
            found.put(*at, value=value)
    if (universe := (file.take("universe") or "vanilla").lower()) not in (
        "vanilla",
        "docker",
        "container",
    ):
        found.leave(f"universe = {universe}", "ongpu submits to the vanilla universe", matters=True)
    file.keep_the_rest()


class _File:
    def __init__(self, found: Imported) -> None:
        self.found = found
        self.values: dict[str, str] = {}
        self.spelt: dict[str, str] = {}
        self.macros: dict[str, str] = dict(_OF_THE_JOB)
        self.used: set[str] = set()
        self.expanded = 0

    def _counted(self, text: str) -> str:
        self.expanded += len(text) + 1
        if self.expanded > MOST_EXPANDED:
            message = f"its macros grow to over {MOST_EXPANDED:,} characters"
            raise refuse("bad-option", message, "look for macros that name each other")
        return text

    def parse(self, text: str) -> None:
        lines = _joined(text)
        branches: list[tuple[bool, bool]] = []  # is this branch taken; was an earlier one
        for line in lines:
            word, _, rest = re.sub(r"\s+", " ", line, count=1).partition(" ")
            pair, word = re.fullmatch(r"([+\w.]+)\s*=\s*(.*)", line), word.lower()
            if not pair and word in ("if", "elif", "else", "endif"):
                earlier = any(branches.pop()) if word != "if" and branches else False
                if word != "endif":
                    branches.append(
                        (not earlier and (word == "else" or self._holds(rest)), earlier)
                    )
            elif not all(taken for taken, _ in branches):
                continue
            elif pair:
                self._set(pair[1], pair[2])
            elif word == "queue":
                self._queue(rest, lines)
                return
            else:
                self.found.leave(line, "this is not followed or understood", matters=True)
        self.found.ignored("", "it has no `queue`, so condor_submit would submit nothing")

    def _set(self, name: str, value: str) -> None:
        key = re.sub(r"^my\.", "+", name.lower())
        key = _SPELLINGS.get(key.lstrip("+"), key)
        if re.search(r"\s#", value):
            self.found.ignored(
                f"{name} = {value}", "to HTCondor, what follows # here is part of the value"
            )
        self.values[key] = re.sub(
            rf"(?i)\$\({re.escape(key)}\)", lambda _: self._counted(self.values.get(key, "")), value
        )
        self.macros[key], self.spelt[key] = self.values[key], name

    def _holds(self, condition: str) -> bool:
        negated, condition = (
            condition.startswith("!"),
            self.expand(condition.lstrip("! ")).strip().lower(),
        )
        if condition.startswith("defined"):
            name = condition[7:].strip()
            return bool(self.macros.get(_SPELLINGS.get(name, name))) != negated
        if condition.startswith("version"):  # as on a current release
            return (">" in condition or "!=" in condition) != negated
        return (condition not in ("", "0", "false", "no")) != negated

    def _queue(self, rest: str, lines: Iterator[str]) -> None:
        while rest.count("(") > rest.count(")") and (more := next(lines, None)) is not None:
            rest += f"\n{more}"
        over = re.fullmatch(r"(?is)\d*\s*([\w, ]*?)\s*\b(in|from|matching)\b\s*(.*)", rest)
        if over:
            names = re.findall(r"\w+", over[1]) or ["item"]
            listed = (
                over[3].strip("() \n") if over[2].lower() == "in" or over[3].startswith("(") else ""
            )
            first = re.split(
                r"[,\s]+",
                listed.split("\n")[0].strip(),
                maxsplit=len(names) - (over[2].lower() == "from"),
            )
            first = (
                [listed.split("\n")[0].strip()]
                if len(names) == 1 and over[2].lower() == "from"
                else first
            )
            for name, value in zip(names, [*first, *[""] * len(names)], strict=False):
                self.macros[name.lower()] = f"{{{name}}}"
                self.found.put("parameters", name, value=value)
        if over or self.expand(rest) not in ("", "1"):
            self.found.leave(
                f"queue {rest}", "a job file is one job: the first is taken", matters=True
            )
        after = list(lines)
        has_more = any(re.match(r"(?i)queue\b", one) for one in after)
        for line in after:
            if has_more:
                self.found.leave(line, "only the first `queue` is taken", matters=True)
            else:
                self.found.ignored(line, "this comes after the last `queue`, so it has no effect")

    def expand(self, text: str, depth: int = 0) -> str:
        def value(match: re.Match[str]) -> str:
            name = match[1].lower()
            self.used.add(name := _SPELLINGS.get(name, name))
            if name not in self.macros and match[2] is None:
                self.found.ignored(
                    match[0], "this is not defined in the file, so it stands for nothing"
                )
            found = self._counted(self.macros.get(name, match[2] or ""))
            return self.expand(found, depth + 1) if depth < 6 and len(found) < 2000 else found

        return re.sub(r"(?<!\$)\$\((\w+)(?::([^)]*))?\)", value, text)

    def take(self, key: str) -> str | None:
        value = self.expand(self.values.pop(key, "")).strip()
        if re.search(r"\$(\$|[A-Za-z_]+)\(", value):
            self.found.leave(
                f"{key} = {value}", "functions in a value are kept as text", matters=True
            )
        return value or None

    def number(self, key: str, sized: bool = False) -> int | None:
        """What is no plain arithmetic stays, as a raw option."""
        text = self.expand(self.values.get(key, "")).strip()
        size = re.fullmatch(r"(?i)([\d.]+)\s*([KMGT])B?", text) if sized else None
        amount = _evaluate(size[1] if size else text)
        if amount is None:
            return None
        del self.values[key]
        return math.ceil(amount * 1024 ** ("KMGT".find(size[2].upper()) - 1) if size else amount)

    def keep_the_rest(self) -> None:
        lines = {
            key: f"{self.spelt[key]} = {self.expand(value)}".strip()
            for key, value in self.values.items()
        }
        for key, line in lines.items():
            close = (
                None
                if key[0] == "+" or key in _KNOWN.split()
                else nearest(key, _KNOWN.split(), 0.85)
            )
            if key in _OURS.split():
                self.found.leave(line, "ongpu sees to these itself")
            elif key in _LOST.split():
                self.found.leave(
                    line, "the project's files travel; these have no other counterpart", True
                )
            elif close:
                self.found.ignored(
                    line, f"HTCondor knows no {self.spelt[key]}; did you mean {close}?"
                )
            elif key not in self.used or key[0] == "+" or key in _KNOWN.split():
                self.found.add("resources", "options", value=line)


def _joined(text: str) -> Iterator[str]:
    kept = (line.strip() for line in text.split("\n") if not line.lstrip().startswith("#"))
    return (
        line.strip() for line in "\n".join(kept).replace("\\\n", " ").split("\n") if line.strip()
    )


def _evaluate(text: str) -> float | None:
    def value(node: ast.AST) -> float:
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            return node.value  # type: ignore[return-value]
        if not isinstance(node, ast.BinOp):
            raise ValueError
        left, right = value(node.left), value(node.right)
        if isinstance(node.op, ast.Div):  # whole numbers divide as in C
            return left // right if type(left) is type(right) is int else left / right
        return _ARITHMETIC[type(node.op)](left, right)  # type: ignore[no-any-return]

    try:
        found = value(ast.parse(text[:200].strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
    return found if 0 <= found < 1e15 else None


def _words(text: str) -> list[str]:
    """In double quotes, single ones group, and doubling escapes. A backslash is plain."""
    if not (text.startswith('"') and text.endswith('"') and len(text) > 1):
        return text.replace('\\"', '"').split()
    words = re.findall(r"(?:'(?:''|[^'])*'|[^\s'])+", text[1:-1].replace('""', '"'))
    return [
        re.sub(r"'((?:''|[^'])*)'", lambda quoted: quoted[1].replace("''", "'"), w) for w in words
    ]
