"""Read the raw options that a user passes on to `sbatch`."""

import re
from collections.abc import Iterator, Sequence

from ongpu.agent.runtime.slurm_steps import expand
from ongpu.model.findings import Finding, error, warning

# With these the job would not be the run that ongpu follows.
_REFUSED = (
    (r"--array|-a", "ongpu sweep --vary i=1..3, with {i} in the command"),
    (r"--wrap", "give the command itself"),
    (r"--test-only", "ongpu check"),
    (r"--wait|-W", "leave it out; `ongpu run` waits"),
)
_OVERRIDDEN = (
    (r"--job-name|-J", "--name NAME"),
    (r"--output|-o|--error|-e|--open-mode", "ongpu logs shows what the command prints"),
    (r"--chdir|-D", "--in-place DIR"),
    (r"--requeue|--no-requeue", "--retries N"),
)
OF_A_CLUSTER = ("-M", "--cluster", "--clusters")
EXCLUDE = ("--exclude", "-x")
NODELIST = ("--nodelist", "-w")
_WITH_NODES = r"(?<!\S)(--exclude|--nodelist|-x|-w)[= ]?(\S+)"


def _named(options: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option's name and value. One line may have several options."""
    for raw in options:
        yield from re.findall(r"(?<!\S)(--[\w-]+|-[A-Za-z])[= ]?((?!-)\S*)", raw)


def faults(options: Sequence[str]) -> Iterator[Finding]:
    for raw in options:
        if not raw.startswith("-"):
            message = f"--option {raw} is not an option of sbatch"
            yield error("bad-option", message, "write it like --exclusive")
    for name, _ in _named(options):
        for pattern, fix in _REFUSED:
            if re.fullmatch(pattern, name):
                message = f"--option {name}: ongpu could not follow such a job"
                yield error("bad-option", message, fix)
        for pattern, fix in _OVERRIDDEN:
            if re.fullmatch(pattern, name):
                message = f"--option {name} has no effect, since ongpu sets that"
                yield warning("no-effect", message, fix)


def values_of(options: Sequence[str], *names: str) -> list[str]:
    """Return the values that the options give to any of these names, in order."""
    return [value.strip("'\"") for name, value in _named(options) if name in names]


def host_lists(options: Sequence[str], *names: str) -> list[str]:
    """Return the lists of nodes that the options give to any of these names, as written."""
    pairs = (pair for option in options for pair in re.findall(_WITH_NODES, option))
    return [hosts for name, hosts in pairs if name in names]


def node_names(options: Sequence[str], *names: str) -> set[str]:
    """Return each node in those lists."""
    return {node for hosts in host_lists(options, *names) for node in expand(hosts)}
