"""Read `#SBATCH` lines as sbatch reads them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ongpu.model.findings import Finding, nearest, warning

Options = dict[str, str | None]  # by each option's full name
# From sbatch's manual.
_WITH_VALUE = """
    account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment
    constraint container core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline
    delay-boot dependency distribution error exclude export export-file extra extra-node-info
    gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint
    input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind
    mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core
    ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition power prefer
    priority profile qos reservation segment signal sockets-per-node switches tasks-per-node
    thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid wait-all-nodes
    wckey workdir wrap cluster
""".split()  # noqa: SIM905
_WITHOUT = """
    contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit
    oversubscribe parsable propagate quiet reboot requeue spread-job test-only use-min-nodes
    verbose wait
""".split()  # noqa: SIM905
_LETTERS = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir
    d:dependency e:error F:nodefile G:gpus H:hold i:input J:job-name k:no-kill L:licenses
    M:clusters m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos
    S:core-spec s:oversubscribe t:time v:verbose W:wait w:nodelist x:exclude
"""
SHORT = {pair[0]: pair[2:] for pair in _LETTERS.split()}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|[^\s#"'\\])+|#""")
_START = re.compile(r"#SBATCH|#SLURM")


class Directive(NamedTuple):
    name: str  # in full; empty for a word that is not known here, and may be a site's own option
    value: str | None  # of an unknown word, the word itself
    line: int = 0  # counted from 0

    @property
    def word(self) -> str:
        """The directive as one argument of sbatch."""
        if not self.name:
            return self.value or ""
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    def __str__(self) -> str:
        """Return the directive as it is written after `#SBATCH`."""
        if not self.name or self.value is None:
            return quote(self.word)
        return f"--{self.name}={quote(self.value)}"


def quote(value: str) -> str:
    """Quote for a #SBATCH line, where a backslash escapes, quotes group and # starts a comment."""
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def end_of_the_header(lines: Sequence[str]) -> int:
    """Return the index of the first command, after which sbatch reads no directive."""
    commands = (n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))
    return next(commands, len(lines))


def of_a_script(text: str) -> list[Directive]:
    lines = text.split("\n")
    header = enumerate(lines[: end_of_the_header(lines)])
    starts = ((number, line, _START.match(line)) for number, line in header)
    return _parse((word, n) for n, line, at in starts if at for word in _words(line[at.end() :]))


def of_options(raw: Iterable[str]) -> list[Directive]:
    """Read options such as `--exclusive`, each written as on a line of its own."""
    return _parse((word, n) for n, line in enumerate(raw) for word in _words(line))


def as_options(directives: Iterable[Directive]) -> Options:
    """Return the known options' values. A later value replaces an earlier one."""
    return {directive.name: directive.value for directive in directives if directive.name}


def full_name(typed: str) -> str:
    """Return the long option that starts with these letters, or "" unless there is just one."""
    known = _WITH_VALUE + _WITHOUT
    names = [typed] if typed in known else [name for name in known if name.startswith(typed)]
    return _ALIASES.get(names[0], names[0]) if len(names) == 1 else ""


def _words(text: str) -> Iterator[str]:
    for word in _WORD.findall(text):
        if word == "#":
            return
        parts = re.findall(r"""\\(.)|"((?:\\.|[^"\\])*)"?|'((?:\\.|[^'\\])*)'?|(.)""", word)
        yield "".join(a + re.sub(r"\\(.)", r"\1", b + c) + d for a, b, c, d in parts)


def _parse(words: Iterator[tuple[str, int]]) -> list[Directive]:
    """Read words, each with its line's number, as getopt_long does."""
    directives = []
    for word, line in words:
        for name, value in _in_one_word(word):
            if value is None and name in _WITH_VALUE:
                value = next(words, ("", line))[0]
            directives.append(Directive(name, value, line))
    return directives


def _in_one_word(word: str) -> Iterator[tuple[str, str | None]]:
    if word.startswith("--"):
        typed, has_value, value = word[2:].partition("=")
        name = full_name(typed)
        yield (name, value if has_value else None) if name else ("", word)
    elif word[:1] != "-" or word[1:2] not in SHORT:
        yield "", word
    elif (name := SHORT[word[1]]) in _WITH_VALUE or name == "no-kill" or len(word) == 2:
        yield name, word[2:] or None
    else:  # several letters, as in -HN2
        yield name, None
        yield from _in_one_word("-" + word[2:])


def ignored(text: str) -> Iterator[Finding]:
    """Warn of the lines that look like directives, and do not do what they seem to."""
    lines = text.split("\n")
    end = end_of_the_header(lines)
    for number, line in enumerate(lines):
        if line.startswith("#SBATCH") and number > end:
            first = lines[end].strip()
            why = f"sbatch ignores this: directives end at line {end + 1}, `{first}`"
            if not any("<<" in earlier for earlier in lines[end:number]):  # another job's script
                yield _ignored(line, why)
        elif not _START.match(line) and re.match(r"(?i)\s*[#!$]!?\s*S?BA?TCH\s+-", line):
            why = "sbatch ignores this: a directive starts its line with exactly #SBATCH"
            yield _ignored(line, why)
    for directive in of_a_script(text):
        if directive.name and re.search(r"\$[\w{(]", directive.value or ""):
            yield _ignored(directive.word, "sbatch does not expand variables in a directive")


def unknown(directives: Iterable[Directive]) -> Iterator[Finding]:
    """Warn of words that are no options of sbatch, unless a site has added them."""
    for word in (directive.word for directive in directives if not directive.name):
        close = nearest(word.lstrip("-").partition("=")[0], _WITH_VALUE + _WITHOUT)
        hint = f"; did you mean --{close}?" if close else ""
        yield _ignored(word, f"sbatch would refuse this, unless the site has added it{hint}")


def _ignored(text: str, why: str) -> Finding:
    return warning("directive-ignored", why, None, [text])
