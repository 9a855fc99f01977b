"""Check a request against a site's inventory, and then with its scheduler.

A job that cannot start is never queued.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from msgspec.structs import replace as changed

from ongpu import schedulers
from ongpu.advice import allowance, capacity
from ongpu.advice.capacity import Verdict
from ongpu.model.findings import Finding, choose_from, info, warning
from ongpu.model.inventory import Inventory
from ongpu.model.job import Request
from ongpu.model.units import counted, show_memory, show_roughly
from ongpu.schedulers.base import Placement, Trial, unused
from ongpu.sites import remembered
from ongpu.sites.connection import Connection

SOON_S = 60
_EIGHTHS = (8, 7, 6, 4, 2)  # of a default share, tried in turn


def place(agent: Connection, request: Request, fresh: bool) -> Placement:
    request, notes = schedulers.queue(agent.site.scheduler).translate(request, agent.site)
    placed = _checked(agent, lambda inventory: _Check(agent, inventory, request), fresh)
    return replace(placed, findings=(*notes, *placed.findings))


def as_it_is_written(agent: Connection, request: Request, trial: Trial, fresh: bool) -> Placement:
    """Check a job script's request, to which nothing is added. `trial` is of the script itself."""
    return _checked(agent, lambda inventory: _OfAScript(agent, inventory, request, trial), fresh)


def _checked(agent: Connection, check: "Callable[[Inventory], _Check]", fresh: bool) -> Placement:
    """Run a check. A remembered inventory may let a request pass, but only a fresh one refuses."""
    if not fresh and (known := remembered.inventory(agent.site)):
        placed = check(known).placement(certain=False)
        if placed:
            return placed
    placed = check(schedulers.queue(agent.site.scheduler).inventory(agent)).placement(certain=True)
    assert placed
    return placed


class _Check:
    def __init__(self, agent: Connection, inventory: Inventory, request: Request) -> None:
        self.agent, self.inventory, self.site = agent, inventory, agent.site
        self.scheduler = schedulers.queue(agent.site.scheduler)
        self.verdict: Verdict = capacity.hold(request, inventory, self.site.habits, self.site.name)
        self.trials: dict[Request, Trial] = {}

    def placement(self, certain: bool) -> Placement | None:
        """Return the placement, or None if it has findings and the inventory is not `certain`."""
        if self.verdict.faults and not certain:
            return None
        request, trial = self._try_partitions()
        verdict = self.verdict
        starts_in_s = None  # the scheduler's estimate knows nothing of faults and obstacles
        if verdict.faults:
            findings = self._faults(trial)
        elif obstacles := self._obstacles(request, trial):
            findings = obstacles
        else:
            findings = self._from_the_trial(request, trial)
            starts_in_s = trial.starts_in_s
        if not certain and (findings or any(f.severity != "info" for f in verdict.notes)):
            return None
        if not (verdict.faults or trial.refusal):
            findings += verdict.notes
            findings += self._unchecked_gpu_memory()
            findings += self._smaller_share_note(request, trial)
        placed = Placement(
            request,
            tuple(findings),
            nodes=verdict.nodes,
            starts_in_s=starts_in_s,
            limits=verdict.limits,
        )
        return self.scheduler.completed(placed, self.inventory, self.site)

    def _trial(self, request: Request) -> Trial:
        if request not in self.trials:
            self.trials[request] = self.scheduler.dry_run(self.agent, request, self.verdict.nodes)
        return self.trials[request]

    def _first_accepted(self, *requests: Request) -> Request | None:
        return next((request for request in requests if not self._trial(request).refusal), None)

    def _try_partitions(self) -> tuple[Request, Trial]:
        """Try the chosen partition, and the others in turn if the scheduler refuses it."""
        request = self._best_request()
        if self._trial(request).refusal:
            accepted = (
                other
                for other in self.verdict.instead
                if self._first_accepted(_with_only_the_default_time(other))
            )
            self.verdict = next(accepted, self.verdict)
            request = self._best_request()
        return request, self._trial(request)

    def _best_request(self) -> Request:
        """Return the request with as many of our defaults as the scheduler accepts.

        A default of ours must never be why a request is refused, or gets less.
        """
        full, timed = self.verdict.request, _with_only_the_default_time(self.verdict)
        if self.verdict.faults:
            return full
        if (
            self.verdict.is_a_guess
            and (self._trial(timed).cpus or 0) >= (full.cpus or 0) * full.nodes
        ):
            full = timed
        taken = self._first_accepted(full, changed(timed, cpus=full.cpus), timed, self.verdict.bare)
        if taken is None or taken == full:
            return full
        return self._first_accepted(*self._smaller_shares(taken)) or taken

    def _smaller_shares(self, taken: Request) -> Iterator[Request]:
        """Yield requests between the whole share and `taken`, the largest first."""
        full = self.verdict.request

        def part(whole: int | None, kept: int | None, eighths: int) -> int | None:
            if kept:
                return kept
            return max(1, whole * eighths // 8) if whole else whole

        for has_memory in (True, False):
            for eighths in _EIGHTHS:
                memory = part(full.memory_mb, taken.memory_mb, eighths)
                cpus = part(full.cpus, taken.cpus, eighths)
                yield changed(taken, cpus=cpus, memory_mb=memory if has_memory else taken.memory_mb)

    def _unchecked_gpu_memory(self) -> list[Finding]:
        if not self.verdict.is_a_guess:
            return []
        why = f"{self.site.name} does not show those nodes' GPUs"
        hidden = unused(self.verdict.request, why, "gpu_memory_mb")
        return [changed(f, fix="name a type that has it, as in --gpus a100:1") for f in hidden]

    def _smaller_share_note(self, request: Request, trial: Trial) -> list[Finding]:
        full = self.verdict.request
        of_the_full_share = self.trials.get(full, Trial())
        refusal = of_the_full_share.refusal
        if not refusal or _show_share(request) == _show_share(full):
            return []
        message = f"the scheduler refuses {_show_share(full)} for it"
        if full.cpus and not request.cpus:
            gets = "the site's default"
            if trial.cpus:
                gets = counted(trial.cpus // request.nodes, "CPU")
            message += f", so it gets {gets}"
            return [warning("share-chosen", message, "--cpus N", refusal.evidence)]
        fix = refusal.fix if of_the_full_share.fix_is_a_site_setting else None
        return [info("share-chosen", f"{message}, so it asks for {_show_share(request)}", fix)]

    def _faults(self, trial: Trial) -> list[Finding]:
        """Return our own refusals. Those that the scheduler's trial contradicts become warnings."""
        verdict = self.verdict
        if trial.refusal or not (trial.answered or self.inventory.rewrites):
            return list(verdict.faults)
        # The scheduler knows its nodes, but its trial knows nothing of limits.
        doubted = list(verdict.no_such_nodes)
        if self.inventory.rewrites:
            doubted += verdict.not_allowed
        why = "; but the scheduler does not refuse it, so ongpu does not either"
        return [
            warning(f.code, f.message + why, f.fix) if f in doubted else f for f in verdict.faults
        ]

    def _obstacles(self, request: Request, trial: Trial) -> list[Finding]:
        """Warn of nodes that are down, of maintenance, or of a limit that the user has reached.

        A trial may fail for want of a node that is up, but the job then only has to wait.
        """
        if trial.refusal and trial.refusal.code != "impossible-request":
            return []
        nodes = self.verdict.nodes
        down = [node.name for node in nodes if not node.up]
        if nodes and len(nodes) - len(down) < request.nodes:
            if window := self.scheduler.maintenance(self.agent, request, nodes):
                return [window]
            message = f"nodes that it needs are down or drained ({', '.join(down[:4])})"
            return [warning("site-busy", f"{message}; it waits for the site to bring them back")]
        if trial.refusal:
            return []
        up = [node for node in nodes if node.up]
        late = trial.is_full or (trial.starts_in_s or 0) > SOON_S
        if late and (window := self.scheduler.maintenance(self.agent, request, up)):
            return [window]
        if not allowance.shared(self.verdict.limits):
            return []
        used = self.scheduler.in_use(self.agent)
        return allowance.at_a_limit(request, self.verdict.limits, *used) if used else []

    def _from_the_trial(self, request: Request, trial: Trial) -> list[Finding]:
        name, wait = self.site.name, trial.starts_in_s or 0
        if trial.refusal:
            findings = [self._explained(trial.refusal, trial, request)]
            if request.account and trial.partition_is_unknown:
                # The scheduler stops at the first fault, so it has not looked at the account.
                unknown = allowance.unknown_account(request.account, self.inventory.rights)
                if unknown:
                    findings.append(unknown)
            return findings
        if wait > SOON_S:
            expects = f"the scheduler expects a start within {show_roughly(wait)}"
            return [warning("site-busy", f"{name} is busy; {expects}")]
        if trial.doubt:
            return [trial.doubt]
        return [warning("site-busy", f"{name} has no such GPUs free now")] if trial.is_full else []

    def _explained(self, refusal: Finding, trial: Trial, request: Request) -> Finding:
        """Reword the scheduler's refusal with what is known of the site."""
        known = [part.name for part in self.inventory.partitions]
        if trial.too_many_jobs and not self.scheduler.queued(self.agent):
            # Sites close a spent allocation with a limit of no jobs.
            message = "the account or QOS takes no job, though you have none queued"
            fix = "another --account or --qos; or ask the site whether the allocation is spent"
            return changed(refusal, message=message, fix=fix)
        if request.partition and trial.partition_is_for_other_groups:
            message = f"partition {request.partition} is for groups that you are not in"
            return changed(refusal, message=message)
        if known and request.partition and trial.partition_is_unknown:
            message = f"{self.site.name} has no partition {request.partition}"
            return changed(refusal, message=message, fix=choose_from(request.partition, known))
        return refusal


class _OfAScript(_Check):
    def __init__(
        self, agent: Connection, inventory: Inventory, request: Request, trial: Trial
    ) -> None:
        usual = next((part.name for part in inventory.partitions if part.default), None)
        request = changed(request, partition=request.partition or trial.partition or usual)
        super().__init__(agent, inventory, request)
        notes = tuple(note for note in self.verdict.notes if note.severity != "info")
        self.verdict = replace(self.verdict, request=request, notes=notes)
        if trial.answered:  # Slurm has found nodes, which need not all be alike
            self.verdict = replace(self.verdict, no_such_nodes=())
        self.trials[request] = trial

    def _try_partitions(self) -> tuple[Request, Trial]:
        return self.verdict.request, self.trials[self.verdict.request]


def _with_only_the_default_time(verdict: Verdict) -> Request:
    return changed(verdict.bare, time_s=verdict.request.time_s)


def _show_share(request: Request) -> str:
    parts = []
    if request.cpus:
        parts.append(counted(request.cpus, "CPU"))
    if request.memory_mb:
        parts.append(show_memory(request.memory_mb))
    return " and ".join(parts) or "the site's default"
