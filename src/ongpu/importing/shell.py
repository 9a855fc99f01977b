"""Read the body of a job script, if every line is of a kind whose meaning is certain.

Those kinds are modules, an activation, exports, and one command with nothing after it.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from ongpu.importing import activation

_PIECE = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*"|((?<![^\s;])(?<!\\.)#[^\n]*)|&&|.)""", re.S)
_NO_EFFECT = re.compile(
    r"""set( +-[eux]*(o +(pipefail|errexit|nounset|xtrace))?)+"""
    r"""|cd +(\$SLURM_SUBMIT_DIR|\$\{SLURM_SUBMIT_DIR\}|"\$\{?SLURM_SUBMIT_DIR\}?")/?"""
)
# Words that mean something only to a shell, or that start more than one process.
_NO_PROGRAM = re.compile(
    r"""(?x) \w+\+?=.* | [.:!{}] | if | for | while | until | case | select | function | time
    | cd | pushd | source | eval | exec | exit | return | set | shopt | unset | export | declare
    | coproc | local | alias | trap | wait | ulimit | umask | read | shift | command | builtin
    | type | module | ml | conda | mamba | micromamba | spack | ibrun | sbatch"""
)
_READ_BY_AN_ACTIVATION = r"PATH|PYTHONHOME|VIRTUAL_ENV|(CONDA|MAMBA)_\w+"
_MODULE_VERBS = (
    *("load", "add", "restore", "purge", "reset", "list", "avail", "av", "spider", "show", "save"),
    *("use", "unuse", "unload", "rm", "del", "swap", "switch", "update", "refresh"),
)


class Unproven(Exception):
    """A job file might not do what this part of the script does."""

    def __init__(self, why: str, text: str) -> None:
        self.why, self.text = why, text


@dataclass
class Body:
    modules: list[str] = field(default_factory=list)
    collection: str | None = None
    use: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    needless: list[str] = field(default_factory=list)  # lines that a run does without


def read(text: str, cpus: str | None) -> Body:
    """Read the lines after the directives. `cpus` is the value of --cpus-per-task."""
    body, activating = Body(), list[str]()
    for line in _statements(text):
        if body.command:
            raise Unproven("it has more than one command", line)
        if _NO_EFFECT.fullmatch(line):
            body.needless.append(line)
        elif activation.is_activation(line):
            if any(re.fullmatch(_READ_BY_AN_ACTIVATION, name) for name in body.variables):
                raise Unproven("an earlier export may change what this does", line)
            activating.append(line)
        else:
            _take(line, _words(_with_known_values(line, cpus)), body, bool(activating))
    if activating:
        body.use = activation.environment_of(activating)
        if body.use is None:
            raise Unproven("only a shell can tell which environment this is", activating[-1])
        is_a_path = "/" in body.use or any("/bin/activate" in line for line in activating)
        if is_a_path and body.use[0] not in "/~$":
            raise Unproven(
                "this environment lies in the folder that it is submitted from", activating[-1]
            )
    return body


def _statements(text: str) -> Iterator[str]:
    pieces: list[str] = []
    for piece, comment in _PIECE.findall(text + "\n\n"):
        if piece in ("\n", ";", "&&"):
            if statement := "".join(pieces).strip(" \t"):
                yield statement
            pieces = []
        elif piece != "\\\n" and not comment:
            pieces.append(piece)


def _with_known_values(line: str, cpus: str | None) -> str:
    if "'" in line or "\\" in line:
        return line
    line = re.sub(r'(?<= )"?\$\{?SHELL\}?"?$', "bash", line)
    pattern = r"\$SLURM_CPUS_PER_TASK\b|\$\{SLURM_CPUS_PER_TASK\}"
    return re.sub(pattern, cpus, line) if cpus and cpus.isdigit() else line


def _words(line: str) -> list[str]:
    """Return the line's words, if a shell would do nothing more than split them."""
    unquoted = re.sub(r"""\\.|'[^']*'|"[^"$`\\]*\"""", "_", line)
    if re.search(r"""['"\\$`|&<>*?()\[\r]|(^|[\s=:])[~#]|\{.*(,|\.\.)""", unquoted):
        raise Unproven("this line needs a shell", line)
    return shlex.split(line)


def _take(line: str, words: list[str], body: Body, is_activated: bool) -> None:
    if words[0] in ("module", "ml"):
        if is_activated or body.variables:
            raise Unproven("a job file loads its modules before all else", line)
        _take_modules(line, words, body)
    elif words[0] == "export" and words[1:]:
        for name, has_value, value in (word.partition("=") for word in words[1:]):
            if not (has_value and name.isidentifier()) or re.match(r"SLURM|\w+_VISIBLE_DEV", name):
                raise Unproven("a job file cannot set this variable in the same way", line)
            body.variables[name] = value
    else:
        body.command = words[1:] if words[0] == "exec" and words[1:] else words
        if _NO_PROGRAM.fullmatch(body.command[0]) or body.command[0].startswith("-"):
            raise Unproven("this line needs a shell", line)


def _take_modules(line: str, words: list[str], body: Body) -> None:
    verb, *names = words[1:] or ["list"]
    is_first = not (body.modules or body.collection)
    if words[0] == "ml" and verb not in _MODULE_VERBS:
        verb, names = "load", words[1:]
    if verb in ("load", "add") and not any(name.startswith("-") for name in names):
        body.modules += names
    elif verb == "restore" and len(names) == 1 and is_first:
        body.collection = names[0]
    elif verb in ("purge", "reset") and is_first:
        body.needless.append(line)
    else:
        raise Unproven("a job file can only load modules", line)
