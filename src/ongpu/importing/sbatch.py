"""Translate an sbatch script if every line can be proved. Otherwise name the script itself."""

import re
from collections.abc import Sequence
from pathlib import Path

from ongpu.agent.base.debug import ignoring
from ongpu.importing import shell
from ongpu.importing.imported import Imported
from ongpu.importing.shell import Body, Unproven
from ongpu.model import command, reach, settings
from ongpu.model.findings import info, warning
from ongpu.model.sbatch import directives
from ongpu.model.sbatch.amounts import NO_REQUEST, Amounts
from ongpu.model.sbatch.directives import Directive, Options
from ongpu.model.tree import Tree

_ONLY_IN_A_SCRIPT = (
    *("array", "signal", "requeue", "chdir", "workdir", "input", "export", "export-file"),
    *("dependency", "test-only", "wrap"),
)
_PLAIN_SHELL = r"#! *(/usr)?/bin/(env +)?(ba)?sh( +(-[leux]+|--login))* *"
_WITHOUT_EFFECT = ("-u", "--unbuffered", "-n1", "--ntasks=1", "-N1", "--nodes=1", "--pty")
_A_SHELL = r"(\S*/)?(ba|z|t?c|k|fi)?sh( (-[il]+|--login))*"


def read(text: str, typed: Sequence[str], imported: Imported) -> None:
    """`typed` is the script's path and its arguments."""
    written = directives.of_a_script(text)
    imported.findings += [*directives.ignored(text), *directives.unknown(written)]
    if written and not text.startswith("#!"):
        first_line = text.partition("\n")[0]
        imported.ignored(first_line, "sbatch would refuse it: its first line is not #!/bin/bash")
    try:
        options, body = _proved(text, written)
    except Unproven as unproven:
        _note_amounts(Amounts(directives.as_options(written)), imported)
        _name_the_script(typed, unproven, bool(written), imported)
    else:
        _translate(options, body, imported)


def _proved(text: str, written: list[Directive]) -> tuple[Options, Body]:
    lines = text.split("\n")
    if text.startswith("#!") and not re.fullmatch(_PLAIN_SHELL, lines[0]):
        raise Unproven("it is not a plain bash script", lines[0])
    if foreign := re.search(r"(?m)^#(PBS|BSUB)\b.*", text):
        raise Unproven("it has another scheduler's directives", foreign[0])
    _insist_on_one_plain_task(written)
    options = directives.as_options(written)
    rest = "\n".join(lines[directives.end_of_the_header(lines) :])
    body = shell.read(rest, options.get("cpus-per-task"))
    if not body.command:
        raise Unproven("it has no command", "")
    line = " ".join(body.command)
    if body.command[0] in ("srun", "salloc"):
        of_the_step, body.command = _step(body.command)
        if written and (of_the_step or not body.command or line.startswith("salloc")):
            raise Unproven("only Slurm can start this step", line)
        _insist_on_one_plain_task(of_the_step)
        options |= directives.as_options(of_the_step)
    if Amounts(options).may_get_unnamed_gpus:
        raise Unproven("it names no number of GPUs, but seems to get some", "")
    _insist_on_the_same_command([*body.command, *body.variables.values()], body.command, line)
    return options, body


def _insist_on_one_plain_task(asked: list[Directive]) -> None:
    for directive in asked:
        is_the_default = directive.word.lower() == "--export=all"
        if not directive.name or (directive.name in _ONLY_IN_A_SCRIPT and not is_the_default):
            raise Unproven("a job file has nothing like this directive", directive.word)
    amounts = Amounts(directives.as_options(asked))
    if amounts.nodes > 1 or (amounts.tasks or 1) > 1:
        sizes = (x.word for x in asked if x.name == "nodes" or x.name.startswith("ntasks"))
        raise Unproven("it has several tasks or nodes", " ".join(sizes))
    if amounts.leaves_nodes_open:
        raise Unproven("Slurm may spread it over several nodes; --nodes=1 would settle that", "")


def _step(words: list[str]) -> tuple[list[Directive], list[str]]:
    """Return what `srun` or `salloc` asks for, and the command. A shell counts as no command."""
    asked: list[Directive] = []
    while words[:1] in (["srun"], ["salloc"]):
        words = words[1:]
        while words and words[0].startswith("-"):
            word, *words = words
            if word == "--":
                break
            found = (
                [] if word in _WITHOUT_EFFECT else directives.of_options([directives.quote(word)])
            )
            if found and found[-1].value == "" and "=" not in word and words:
                found[-1] = found[-1]._replace(value=words.pop(0))
            asked += (x for x in found if x.word not in _WITHOUT_EFFECT)
    if any(directive.name in NO_REQUEST for directive in asked if directive.name != "job-name"):
        raise Unproven("only Slurm can start this step", " ".join(x.word for x in asked))
    return asked, [] if re.fullmatch(_A_SHELL, " ".join(words)) else words


def _insist_on_the_same_command(texts: list[str], words: list[str], line: str) -> None:
    """Refuse a command that would notice that it is not in its script any more."""
    if command.placeholders(texts) & set(settings.BUILT_IN):
        raise Unproven("a job file would fill in the word in braces", line)
    if re.search(r"torchrun|torch\.distributed", line) and not re.search(r"--nproc.per.node", line):
        raise Unproven("without its script, torchrun would start a process for each GPU", line)

    def read_file(path: str, most: int) -> bytes | None:
        with ignoring(OSError, ValueError):
            if Path(path).is_file():
                with open(path, "rb") as file:
                    return file.read(most)
        return None

    for path, text in reach.sources([words], ".", Tree({}, read_file)).items():
        if used := re.search(r"SLURM_\w*|\b(srun|sbatch|scontrol)\b", text):
            raise Unproven(f"{path} uses {used[0]}", line)


def _name_the_script(
    typed: Sequence[str], unproven: Unproven, has_directives: bool, imported: Imported
) -> None:
    imported.command, imported.is_the_script = list(typed), True
    message = f"the job file runs {typed[0]} itself, and is no translation: {unproven.why}"
    evidence = [unproven.text[:200]] if unproven.text else []
    imported.findings.append(warning("not-imported", message, None, evidence))
    if not has_directives:
        message = "the script has no #SBATCH lines, so its job gets no GPU"
        imported.findings.append(warning("not-imported", message, "set `gpus` under [resources]"))


def _note_amounts(amounts: Amounts, imported: Imported) -> None:
    for key in ("nodes", "gpus", "gpu_type", "cpus", "memory_mb", "time_s"):
        setattr(imported, key, getattr(amounts, key))
    imported.partition, imported.account = amounts.partition, amounts.account
    imported.qos = amounts.qos


def _translate(options: Options, body: Body, imported: Imported) -> None:
    amounts = Amounts(options)
    _note_amounts(amounts, imported)
    imported.command, imported.modules = body.command or None, body.modules
    if amounts.gpus is None:
        imported.put("resources", "gpus", value=0)
        imported.leave("", "the script asks for no GPU, so `gpus` is 0")
    settings_and_values = {
        ("name",): options.get("job-name"),
        ("notify",): options.get("mail-user"),
        ("launcher",): "none" if body.command else None,  # or ongpu might start several processes
        ("resources", "constraint"): amounts.constraint,
        ("resources", "options"): list(amounts.request.options),
        ("environment", "module_collection"): body.collection,
        ("environment", "use"): body.use,
        ("environment", "variables"): body.variables,
    }
    for at, value in settings_and_values.items():
        if value:
            imported.put(*at, value=value)
    for line in body.needless:
        imported.leave(line, "a run needs none of these")
    for name in (name for name in NO_REQUEST if name in options):
        word = Directive(name, options[name]).word
        if name in ("get-user-env", "export"):
            imported.inherits = word
        elif name not in ("job-name", "mail-user"):
            imported.leave(word, "ongpu handles these itself")
    if not body.command:
        message = "the script opens an interactive shell, which is no command for a run"
        fix = "ongpu shell opens one, with what this job file asks for"
        imported.findings.append(info("not-imported", message, fix))
