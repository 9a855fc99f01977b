"""The body of a job script: its modules, environment, variables and command."""

import re
import shlex

from ongpu.importing.imported import Imported

_BLOCK = re.compile(r"(if|for|while|until|case|function)\b|\w+\s*\(\)|[({]|.*<<")
_CHATTER = re.compile(
    r"(echo|date|pwd|hostname|nvidia-smi|printenv|which|exit|(conda )?deactivate)\b[^>|;&]*$"
)
_UNNEEDED = re.compile(
    r"(module|ml) +(-\S+ +)*(purge|reset|list)\b[^;&]*$|ml$"
    r"|cd +\"?\$\{?SLURM_SUBMIT_DIR\}?\"?$"
    r"|(source|\.) +\S*/(conda|mamba)\.sh\"?$|eval .*shell.* hook"
)
_SRUN_FLAGS = (
    "-l -u -v -K -O -s -Q -X --label --unbuffered --verbose --exclusive --overlap --exact --pty"
)


def read(lines: list[str], found: Imported) -> None:
    text = re.sub(r"\s*\\\n\s*", " ", "\n".join(lines))
    statements, rest = _statements(text.split("\n"))
    works = (at for at, x in enumerate(statements) if not (_CHATTER.match(x) or _prepares(x)))
    start = next(works, len(statements))
    if start == len(statements) and statements and not rest and _CHATTER.match(statements[-1]):
        start -= 1  # such as nvidia-smi, in a first job
    strict = [line for line in statements[:start] if line.startswith("set ")]
    ordered = any(
        re.match(r"(module|ml) +(use|unuse|swap|switch|unload|rm)\b", x) for x in statements[:start]
    )
    for line in statements[:start]:
        if line not in strict:
            _preparation(line, found, ordered)
    body = statements[start:]
    while len(body) > 1 and not rest and _CHATTER.match(body[-1]):
        found.leave(body.pop(), "these only print, after the work")
    body = [_without_srun(line, found) for line in body]
    words = _literal(body[0]) if len(body) == 1 and not rest else None
    if words and not re.match(r"\w+=|time$", words[0]):
        found.command = words
        for line in strict:
            found.leave(line, "a run needs none of these")
    elif body or rest:
        found.command = ["bash", "-c", "\n".join([*strict, *body, *rest]).strip()]
    else:
        found.leave("", "it has no command; put one in the job file", matters=True)
    if "SLURM_ARRAY" in text:
        found.leave(
            "$SLURM_ARRAY_TASK_ID", "ongpu runs no job arrays, so this is not set", matters=True
        )


def _statements(lines: list[str]) -> tuple[list[str], list[str]]:
    """The simple ones, and from the first block or open quote on, the lines as they are."""
    found: list[str] = []
    for at, raw in enumerate(lines):
        code = re.match(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<=\S)#|[^#'"\\])*""", raw.strip())
        assert code
        line, after = code[0].strip(), raw.strip()[code.end() :]
        if _BLOCK.match(line) or after[:1] not in ("", "#") or line.endswith(("|", "&&")):
            return found, lines[at:]
        parts = re.split(r"\s*(?:;|&&)\s*", line)
        found += filter(
            None, parts if not re.search("['\"(]", line) and all(map(_prepares, parts)) else [line]
        )
    return found, []


def _prepares(line: str) -> bool:
    return bool(
        re.match(
            r"(module|ml|source|\.|export|unset|cd|set|eval|mkdir|ulimit|umask) |ml$|-"
            r"""|(conda|mamba|micromamba) +activate|\w+=(\$\(.*\)|"[^"]*"|'[^']*'|\S)*+$""",
            line,
        )
    )


def _literal(line: str) -> list[str] | None:
    """Its words, if a shell would do nothing more than split them."""
    unquoted = re.sub(r"""\\.|'[^']*'|"[^"$`]*\"""", "_", line)
    needs_a_shell = r"['\"\\$`|&;<>*?()\[]|(^|[\s=:])~|\{.*,"
    return None if re.search(needs_a_shell, unquoted) else shlex.split(line)


def _preparation(line: str, found: Imported, ordered: bool) -> None:
    words = _literal(line) or []
    verb, names = (
        (words[1], words[2:]) if words[:1] == ["module"] and words[1:] else ("", words[1:])
    )
    if words[:1] == ["ml"] and names:
        verb, names = (
            (names[0], names[1:])
            if names[0] in ("load", "restore", "use", "unload", "swap")
            else ("load", names)
        )
    activate = re.fullmatch(
        r"""(?:source|\.) +"?(\S+?)/bin/activate"?"""
        r"""|(?:conda|mamba|micromamba|source) +activate +"?(\S+?)"?""",
        line,
    )
    variable = re.fullmatch(r"(?:export +)?([A-Za-z_]\w*)=(.*)", line)
    if line.startswith("-"):
        found.ignored(
            line, "this is no directive, and no command; has #SBATCH slipped off its line?"
        )
    elif variable and variable[1] == "CUDA_VISIBLE_DEVICES":
        found.leave(line, "a run sees only the GPUs that it is given", matters=True)
    elif _UNNEEDED.match(line):
        found.leave(line, "a run needs none of these")
    elif verb in ("load", "add") and not any(name.startswith("-") for name in names):
        found.modules += names
        if ordered:  # `modules` load before `setup`, and here the order matters
            found.put("environment", "modules", value=[])
            found.add("environment", "setup", value=line)
    elif verb == "restore" and len(names) == 1 and not ordered:
        found.put("environment", "module_collection", value=names[0])
    elif activate and not re.search(r"[`(]|\$\{?(?!HOME|USER|SCRATCH|WORK)\w", line):
        found.put("environment", "use", value=activate[1] or activate[2])
    elif variable and len(value := _literal(variable[2]) or []) == 1:
        found.put("environment", "variables", variable[1], value=value[0])
    else:
        if line.startswith("cd "):
            found.leave(
                line,
                "kept in `setup`; but only what is made in the run's own folder is an output",
                True,
            )
        # The command is another process, and sees only what is exported.
        is_own = variable and not line.startswith("export") and " " not in variable[2].strip('"')
        found.add(
            "environment",
            "setup",
            value=f"export {line}" if is_own or re.match(r'\w+="?\$\(', line) else line,
        )


def _without_srun(line: str, found: Imported) -> str:
    # Any other option has a value: after =, joined to its letter, or as the next word.
    flags = "|".join(_SRUN_FLAGS.split())
    options = (
        rf"(?: +(?:(?:{flags}|--kill-on-bad-exit)(?= )|--[\w-]+=\S+|-\w\S+|(?:-\w|--[\w-]+) +\S+))*"
    )
    launcher = re.match(rf"(?:srun|ibrun){options} +", line)
    if launcher and " -" in launcher[0]:
        found.leave(launcher[0].strip(), "ongpu starts the command itself, without these")
    return line[launcher.end() :] if launcher else line
