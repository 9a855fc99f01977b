"""Look through a job script's body for what a run's copy of the project would not give it."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as changed

from ongpu.model import reach
from ongpu.model.data import is_under
from ongpu.model.findings import Finding, error, warning
from ongpu.model.reach import Sources
from ongpu.model.sbatch import directives
from ongpu.model.sbatch.script import JobScript
from ongpu.model.tree import Tree

_SLURMS = ("srun", "sbatch", "salloc", "scontrol", "scancel", "squeue", "sacct")
_FIXED_PLACE = r"/[\w$]|~|\$\{?(HOME|WORK|SCRATCH|PROJECT)\b"
_OF_ONE_JOB = r"^/(tmp|dev/shm)\b|SLURM_\w*(ID|TMPDIR)|TMPDIR|\$\$"
_CD = r"""(?:^|[;&(]|\b(?:then|do) )\s*(?:cd|pushd) +([^\s;&|)]+)"""
_MAKES_AN_ENVIRONMENT = (
    r"-m +venv|\bvirtualenv |\buv +(venv|sync|run)|\b(poetry|pdm) |\b(tar|unzip|ln) "
)


def _statements(text: str) -> Iterator[str]:
    """Yield the lines without comments or quotes, and with the script's own variables filled in."""
    values = {"SLURM_SUBMIT_DIR": ".", "PWD": "."}
    for line in _code(text).replace("\\\n", " ").split("\n"):
        line = re.sub("[\"']", "", line).strip()
        line = re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda x: values.get(x[1] or x[2], x[0]), line)[:2000]
        if assigned := re.fullmatch(r"(?:export +)?(\w+)=(\S*)", line):
            values[assigned[1]] = assigned[2]
        yield line


def _code(text: str) -> str:
    """Return a shell script without its comments, and without what it only prints."""
    text = re.sub(r"(?m)(^|\s)#.*", r"\1", text)
    return re.sub(
        r"(?m)^\s*(echo|printf) (?:(?!\$\()[^|&`\n])*?(\"[^\"`(]*\"|'[^']*')? *$", "", text
    )


def elsewhere(script: JobScript, tree: Tree) -> list[Finding]:
    """Warn if the script works in a fixed folder, or runs a fixed copy of the project's code."""
    folder = directives.as_options(directives.of_a_script(script.text)).get("chdir") or ""
    lines = [f"#SBATCH --chdir={folder}"] if folder.startswith("/") else []
    own = {posixpath.basename(name) for name in tree.code if name.endswith((".py", ".sh"))}
    for line in _statements(script.text):
        places = re.findall(_CD, line)
        places += [word for word in line.split() if posixpath.basename(word) in own]
        if any(re.match(_FIXED_PLACE, x) and not re.search(_OF_ONE_JOB, x) for x in places):
            lines.append(line)
    if not (lines and tree.code):
        return []
    message = (
        "the script works in a folder of the site's, so it runs the code that is there, "
        "and what it writes there is not pulled"
    )
    fix = "to run your copy, use $SLURM_SUBMIT_DIR; or to pull from there, --in-place DIR"
    return [warning("outside-the-copy", message, fix, lines[:3])]


def with_its_environments(
    script: JobScript, tree: Tree, root: Path, subfolder: str, inputs: list[str], is_here: bool
) -> tuple[Tree, list[Finding]]:
    """Link an environment that the script expects inside the project, or refuse the script.

    Without `set -e` it would go on under the site's own Python. `is_here` is whether the site sees
    this machine's files.
    """
    if not tree.code or re.search(_MAKES_AN_ENVIRONMENT, _code(script.text)):
        return tree, []
    chdir = directives.as_options(directives.of_a_script(script.text)).get("chdir") or "."
    folder, links, findings = posixpath.join(subfolder, chdir), {}, []
    for line in _statements(script.text):
        for place in re.findall(_CD, line):
            folder = posixpath.join(folder, place)
        for name in re.findall(r"(?<!\S)([\w.][\w./-]*)/bin/(?:activate|python[\d.]*)(?!\S)", line):
            path = posixpath.normpath(posixpath.join(folder, name))
            is_there = any(is_under(x, path) or is_under(path, x) for x in (*tree.code, *inputs))
            if is_there or re.search(r"^/|[$~]", posixpath.join(folder, name)):
                continue
            if is_here and (root / path).is_dir() and not path.startswith(".."):
                links[path] = ("link", str(root / path))
            else:
                message = (
                    f"{script.path} uses the environment {name}, which is not in the run's copy"
                )
                fix = (
                    "give its full path on the site; or remove that line, "
                    "and list the packages under [environment] in ongpu.toml"
                )
                findings.append(error("file-not-shipped", message, fix, [line[:200]]))
    return replace(tree, code=tree.code | links), findings[:1]


def with_what_it_uses(script: JobScript, sources: Sources) -> JobScript:
    """Note what the script, or code that it leads to, uses of Slurm."""
    calls = set()
    for path, text in sources.items():
        if reach.is_python(path, text):  # only a string that starts with the program's name counts
            starts_programs = re.search(r"subprocess|os\.(system|popen|exec)", text)
            code = " ".join(
                re.findall(r"""(?<!["'])["'](\w+)[ "']""", text if starts_programs else "")
            )
        else:
            code = "" if path == reach.THE_COMMAND or path.endswith(reach.CONFIGS) else _code(text)
        calls |= {name for name in _SLURMS if re.search(rf"(?<![\w.-]){name}(?![\w./=-])", code)}
    counts = re.search(r"SLURM_ARRAY_TASK_(COUNT|MIN|MAX|STEP)", "\n".join(sources.values()))
    return changed(script, calls=tuple(sorted(calls)), counts_its_tasks=bool(counts))
