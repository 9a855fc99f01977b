"""Look at a site's hosts, plan what they lack, carry it out, and see that it works."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ongpu.model.findings import Error, Finding, error, refuse, warning
from ongpu.model.progress import Progress
from ongpu.provision import cudnn, cudnn_archive, docker, htcondor, mesh
from ongpu.provision.engine import Deployment, Step
from ongpu.provision.machine import Machine
from ongpu.runs import lookup
from ongpu.runs.adding import add_site
from ongpu.sites import config, ssh
from ongpu.sites.config import Site

Titles = dict[str, list[str]]  # by host


@dataclass(frozen=True)
class Wanted:
    mesh: bool = False
    cudnn: Path | None = None
    htcondor: bool = False
    docker: str | None = None  # a version, or empty for any


class Setup:
    def __init__(
        self,
        site: Site,
        wanted: Wanted,
        passwords: Callable[[Machine], Iterator[str]],
        progress: Progress,
    ) -> None:
        """Refuses before anything is changed, if any host cannot be set up."""
        _insist_on_hosts(site, wanted)
        self.site, self.wanted, self.progress = site, wanted, progress
        self.pool = site.pool if wanted.htcondor else None
        if wanted.cudnn:
            progress.step(f"reading {wanted.cudnn}")
        archive = wanted.cudnn and cudnn_archive.read(wanted.cudnn)
        progress.step(f"looking at {site.name}")
        self.machines = machines = _machines(site)
        self.findings = [found for one in machines if (found := one.missing_driver())]
        for one in machines if wanted != Wanted() else ():
            one.become_root(passwords)
        if machines[1:] and (wanted.mesh or wanted.htcondor):
            mesh.insist_on_distinct(machines)
        parts = [cudnn.steps(machines, archive)] if archive else []
        if wanted.mesh:
            parts.insert(0, mesh.steps(machines, site.name))
            self.findings += mesh.doubts(machines)
        pool = htcondor.steps(machines) if self.pool else {}
        self._deployment = Deployment(
            {
                one: [step for part in parts for step in part[one]] + self._services(one, pool)
                for one in machines
            }
        )
        self.plan = _titles(self._deployment.plan())
        self.adds_a_site = self._lacks_its_site()

    def _services(self, machine: Machine, pool: dict[Machine, list[Step]]) -> list[Step]:
        version, own = self.wanted.docker, pool.get(machine, [])
        engine = [] if version is None else docker.steps(machine, version)
        if not own and not (engine and htcondor.is_ours(machine)):
            return engine
        if engine or docker.is_ours(machine):
            own = [*own, docker.for_htcondor()]
        return [*engine, *own, htcondor.start(machine, own)]

    def _lacks_its_site(self) -> bool:
        manager = self.machines[0]
        if not self.pool:
            return False
        if manager.user == "root":
            fix = f"as an ordinary user of {manager.name}: ongpu site add {self.pool}"
            self.findings.append(warning("bad-site", "HTCondor takes no jobs from root", fix))
            return False
        if self.pool not in config.names():
            return True
        found = config.load(self.pool)
        if (found.ssh, found.scheduler) != (manager.agent.site.ssh, "htcondor"):
            message = f"the pool's name would be {self.pool}, which is another site's"
            raise refuse("bad-option", message, f"ongpu site rm {self.pool}")
        return False

    def carry_out(self) -> tuple[Titles, list[Finding]]:
        """What was changed, and what is wrong. Where nothing is due, that is still proved."""
        done, findings = (
            self._deployment.carry_out(self.progress) if any(self.plan.values()) else ({}, [])
        )
        machines = self.machines
        if self.wanted.mesh and not findings:
            self.progress.step("logging in from each host to the others")
            findings += filter(None, (mesh.prove(one, machines) for one in machines))
        if self.wanted.docker is not None and not findings:
            findings += filter(None, map(docker.prove, machines))
        if self.pool and not findings:
            self.progress.step("waiting for the hosts to show in the pool")
            findings += htcondor.prove(machines, self.wanted.docker is not None)
        if self.adds_a_site and not any(one.severity == "error" for one in findings):
            first = machines[0].agent.site
            given = {"ssh": first.ssh, "scheduler": "htcondor", "python": first.python}
            # A root of its own, since the runs in the hosts' root have no scheduler.
            add_site(str(self.pool), given | {"root": f"{first.root}-pool"}, {}, self.progress)
        return _titles(done), findings


def _insist_on_hosts(site: Site, wanted: Wanted) -> None:
    if site.scheduler:
        message = f"{site.name} has a scheduler, and only bare hosts and `local` can be set up"
        raise refuse("bad-option", message, "ongpu site ls")
    if site.host and (wanted.mesh or wanted.htcondor):
        message = "--mesh and --htcondor are for all of a site's hosts"
        raise refuse("bad-option", message, f"ongpu hosts setup {site.name}")
    if wanted.mesh and not site.hosts:
        message = "--mesh: this machine has no other hosts to log in to"
        raise refuse("bad-option", message, "ongpu site add NAME --hostfile FILE")
    docker.check_version(wanted.docker or "")


def _machines(site: Site) -> list[Machine]:
    members = site.members()
    # A terminal takes one question at a time.
    turns = [[member] for member in members] if ssh.has_terminal() else [members]
    found: dict[str, Machine | Finding] = {}
    for turn in turns:
        found |= lookup.side_by_side(turn, Machine, may_prompt=True)
    answers = [found[member.address] for member in members]
    if dead := [one for one in answers if isinstance(one, Finding)]:
        raise Error(*(error(one.code, one.message, one.fix, one.evidence) for one in dead))
    return [one for one in answers if isinstance(one, Machine)]


def _titles(steps: dict[Machine, list[Step]]) -> Titles:
    return {machine.name: [step.title for step in own] for machine, own in steps.items()}
