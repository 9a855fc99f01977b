"""Put together all that decides which build of a framework a project gets."""

from collections.abc import Callable, Iterable, Sequence

from ongpu.advice import frameworks
from ongpu.advice.fitting import Wish
from ongpu.agent.rpc import operations
from ongpu.environments import horovod
from ongpu.environments.needs import Clues, Needs
from ongpu.model.job import Environment
from ongpu.runs.place import target
from ongpu.sites.connection import Connection


def of(
    needs: Needs,
    stated: Environment,
    agent: Connection,
    architecture: str,
    brought_in: Callable[[dict[str, str]], Iterable[str]],
) -> Wish:
    """`brought_in` gets the named frameworks' packages, and returns lines for installed ones."""
    clues = needs.clues or Clues()
    lines = [*needs.requirements, *clues.declared]
    named = frameworks.stated(lines, architecture)
    if indexes := needs.indexes:  # whose names say what their torch is built for
        own = [indexes.pinned["torch"].url] if "torch" in indexes.pinned else []
        if own or indexes.first:  # no other index has a say in what these have
            lines = [line for line in lines if not line.startswith("--extra-index-url")]
        lines += [f"--index-url {url}" for url in (*indexes.first[::-1], *own)]
    limits = (*needs.constraints, *needs.preferred)
    lines += (x for x in limits if frameworks.stated([x], architecture).keys() & named.keys())
    lines += brought_in({key: requirement.name for key, requirement in named.items()})
    wheels: Sequence[str] = ()
    if "torch" in named or any(one.module == "torch" for one in clues.wanted):
        wheels = agent.call(operations.survey.site_wheels, login=agent.site.is_remote)
    return Wish(
        lines,
        needs.python,
        stated.day,
        wheels,
        needs.conda or (),
        limits,
        needs.tensorflow_1,
        target.all_of(agent.site) if needs.tensorflow_1 else (),
        compiles_horovod(needs, agent),
        architecture,
    )


def compiles_horovod(needs: Needs, agent: Connection) -> bool:
    """Return whether Horovod must be compiled: it is asked for, and the site has no wheel."""
    if not any(map(horovod.is_its_source, needs.requirements)):
        return False
    wheels = agent.call(operations.survey.site_wheels, login=agent.site.is_remote)
    return not any(name.startswith("horovod-") for name in wheels)
