"""`--htcondor`: a pool whose first host is its manager and its submit host, and all run jobs."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator, Sequence

from pyinfra.api import operation

from ongpu.model.findings import Error, Finding, error, refuse, warning
from ongpu.provision import mesh, operations
from ongpu.provision.engine import Step
from ongpu.provision.machine import Machine
from ongpu.provision.operations import Commands, ask, download, holds, install, offered, refresh

CONFIG = "/etc/condor/config.d/60-ongpu.config"
KEY, TOKEN = "/etc/condor/passwords.d/ongpu", "/etc/condor/tokens.d/ongpu"
SLOT_USER = "condor-slot"
_ADD_USER = "useradd --system --user-group -M --home-dir /nonexistent --shell /bin/false"
PORT, JOINS_WITHIN = 9618, 90
_REPOSITORY, _CHANNEL = "https://htcss-downloads.chtc.wisc.edu/repo", "25.0"  # long-term support
_EVERY_HOST = """\
CONDOR_HOST = {manager}
NETWORK_HOSTNAME = {hostname}
NETWORK_INTERFACE = {address}
BIND_ALL_INTERFACES = false

use role : get_htcondor_execute
{roles}
# Even to look, one must be a daemon with the pool's key or a user of this machine.
TRUST_DOMAIN = ongpu
SEC_TOKEN_ISSUER_KEY = ongpu
SEC_READ_AUTHENTICATION = REQUIRED
SEC_READ_AUTHENTICATION_METHODS = IDTOKENS, FS
SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS, FS

use feature : PartitionableSlot
ASSIGN_CPU_AFFINITY = true

# A job that does not run as its owner has its slot's account, and so cannot read another's files.
{slot_users}DEDICATED_EXECUTE_ACCOUNT_REGEXP = {prefix}[0-9]+

use feature : GPUs
ENVIRONMENT_FOR_AssignedGPUs = GPU_DEVICE_ORDINAL=/(CUDA|OCL)// CUDA_VISIBLE_DEVICES=/CUDA//

# For jobs on several hosts, which hang with the defaults of the last two.
DedicatedScheduler = "DedicatedScheduler@{manager_name}"
STARTD_ATTRS = $(STARTD_ATTRS) DedicatedScheduler
CLAIM_PARTITIONABLE_LEFTOVERS = false
CLAIM_WORKLIFE = 0
UNUSED_CLAIM_TIMEOUT = 10
# Their scheduler may claim one slot too many, and then never gives its GPUs back.
START = State =!= "Claimed" || Activity =!= "Idle" || time() - EnteredCurrentActivity < 60

# The defaults are for pools of thousands, and start a job only after a minute.
NEGOTIATOR_INTERVAL = 10
NEGOTIATOR_CYCLE_DELAY = 2
NEGOTIATOR_MIN_INTERVAL = 2
SCHEDD_INTERVAL = 30
PERIODIC_EXPR_INTERVAL = 10
UPDATE_INTERVAL = 10
"""
# The submit role comes last, since each role sets anew who may write.
_MANAGER = "use role : get_htcondor_central_manager\nuse role : get_htcondor_submit\n"
# Without it, condor_ssh_to_job fails for such accounts. Debian puts it where it is not looked for.
_SHIM = "/usr/lib/condor/libgetpwnam.so"


def is_ours(machine: Machine) -> bool:
    return machine.read(CONFIG) is not None


def steps(machines: Sequence[Machine]) -> dict[Machine, list[Step]]:
    for one in machines:
        one.insist_on_packages("HTCondor")
    if taken := [one for one in machines if one.gpus.condor and not is_ours(one)]:
        raise Error(*map(_in_another_pool, taken))
    key = next(filter(None, (one.read(KEY) for one in machines)), secrets.token_hex(32))
    mark = f"# for the key {hashlib.sha256(key.encode(errors='replace')).hexdigest()[:12]}"
    # One machine needs no network, and so stays a pool when its address changes.
    addresses = {x: mesh.address_of(x) if machines[1:] else "127.0.0.1" for x in machines}
    manager = addresses[machines[0]]

    def of(one: Machine) -> list[Step]:
        # A slot has at least one CPU, and keeps its number for a moment after its job has gone.
        slots = range(1, 2 * one.cpus + 1)
        accounts = f"for n in $(seq {len(slots)}); do id {SLOT_USER}$n >/dev/null 2>&1 ||"
        config = _EVERY_HOST.format(
            manager=f"[{manager}]" if ":" in manager else manager,
            manager_name=machines[0].hostname,
            hostname=one.hostname,
            address=addresses[one],
            roles=_MANAGER * (one is machines[0]),
            slot_users="".join(f"SLOT1_{n}_USER = {SLOT_USER}{n}\n" for n in slots),
            prefix=SLOT_USER,
        )
        role = "manager, submit host and execute host" if one is machines[0] else "execute host"
        token = "condor_token_create -key ongpu -identity condor@ongpu"
        return [
            Step(f"install HTCondor{operations.OR_ITS_MAKERS}", _install),
            operations.unless(
                f"give each slot an account, {SLOT_USER}1 to {SLOT_USER}{len(slots)}",
                f"{accounts} exit 1; done",
                f"{accounts} {_ADD_USER} {SLOT_USER}$n || exit; done",
            ),
            operations.file(
                f"make it the pool's {role}: {CONFIG}", CONFIG, operations.whole(config)
            ),
            operations.file(f"write the pool's key, {KEY}", KEY, key, "600"),
            operations.unless(
                f"give its daemons a token, {TOKEN}",
                f"grep -qxF '{mark}' {TOKEN}",
                f"umask 077; mkdir -p /etc/condor/tokens.d; token=$({token}) && "
                f"printf '%s\\n' '{mark}' \"$token\" > {TOKEN}",
            ),
            *[Step(f"open port {PORT} in its firewall", _open_the_port)] * bool(machines[1:]),
        ]

    return {one: of(one) for one in machines}


def _in_another_pool(machine: Machine) -> Finding:
    ssh = machine.agent.site.ssh
    fix = f"use that pool: ongpu site add pool{f' --ssh {ssh}' if ssh else ''}; or stop it first"
    return error("setup-failed", f"{machine.name} runs an HTCondor that ongpu did not set up", fix)


def start(machine: Machine, follows: Sequence[Step]) -> Step:
    title = "restart HTCondor, which ends its running jobs" if machine.gpus.condor else None
    # It finds its GPUs and its groups only when it starts.
    cards = " ".join(card.uuid for card in machine.gpus.cards)
    settings = f"cat /etc/condor/config.d/*ongpu* {TOKEN}; id condor; echo {cards}"
    return operations.service(
        title or "start HTCondor, now and at boot", "condor", settings, follows
    )


@operation()
def _install() -> Commands:
    if not holds("test -x /usr/sbin/condor_master"):
        yield from refresh()
        known = {name: offered(name) for name in ("condor", "htcondor")}
        # Older releases lack the roles that the settings use.
        name = next((x for x, found in known.items() if found and _is_recent(found[0])), None)
        if not name:
            yield from _add_its_repository()
        yield from install(name or "condor")
    if holds(f"[ -e /usr/lib/libgetpwnam.so -a ! -e {_SHIM} ]"):
        yield f"mkdir -p /usr/lib/condor && ln -s /usr/lib/libgetpwnam.so {_SHIM}"


def _is_recent(version: str) -> bool:
    return int(version.partition(".")[0].rpartition(":")[2]) >= 10


def _add_its_repository() -> Commands:
    machine = operations.machine()
    if machine.family == "debian":
        system = "ubuntu" if "ubuntu" in machine.kin else "debian"
        listed = f"{_REPOSITORY}/{system}/htcondor-{_CHANNEL}-{machine.codename}.list"
        yield from download(
            f"{_REPOSITORY}/keys/HTCondor-{_CHANNEL}-Key", "/etc/apt/keyrings/htcondor.asc"
        )
        yield from download(listed, "/etc/apt/sources.list.d/htcondor.list")
        yield from refresh()
        return
    if (major := machine.version.partition(".")[0]) not in ("8", "9", "10"):
        message = f"{machine.name}: no repository of HTCondor's is known for {machine.title}"
        raise refuse(
            "unsupported-system", message, "install its package `condor`, and call this again"
        )
    epel = f"https://dl.fedoraproject.org/pub/epel/epel-release-latest-{major}.noarch.rpm"
    yield "dnf -y install dnf-plugins-core"
    yield f"dnf -y install epel-release || dnf -y install {epel}"
    # EPEL's script knows each rebuild's name for that repository; Oracle has an EPEL of its own.
    yield f"crb enable || dnf config-manager --enable ol{major}_codeready_builder"
    yield f"dnf -y install {_REPOSITORY}/{_CHANNEL}/htcondor-release-current.el{major}.noarch.rpm"


@operation()
def _open_the_port() -> Commands:
    if holds(f"firewall-cmd --state && ! firewall-cmd --permanent --query-port={PORT}/tcp"):
        yield f"firewall-cmd --add-port={PORT}/tcp"
        yield f"firewall-cmd --add-port={PORT}/tcp --permanent"
    if "Status: active" in (rules := ask("ufw status")) and f"{PORT}/tcp" not in rules:
        yield f"ufw allow {PORT}/tcp"


def prove(machines: Sequence[Machine], with_docker: bool) -> list[Finding]:
    """As the user, who is to submit there."""
    manager, deadline = machines[0], time.monotonic() + JOINS_WITHIN
    query = "condor_q -totals >/dev/null && condor_status -constraint PartitionableSlot"
    while True:
        listed = manager.run(f"{query} -af Machine 'int(TotalGPUs ?: 0)' HasDocker", False).out
        slots = {name: rest for name, *rest in re.findall(r"(\S+) (\d+) (\w+)", listed.lower())}
        joined = {one: slots.get(one.hostname.lower()) for one in machines}
        if all(joined.values()) or time.monotonic() > deadline:
            return [x for one in machines for x in _faults(one, joined[one], with_docker)]
        time.sleep(1)


def _faults(machine: Machine, slot: list[str] | None, with_docker: bool) -> Iterator[Finding]:
    if not slot:
        fix = f"let the hosts reach each other's port {PORT}, in the cloud's firewall too"
        said = machine.run("tail -qn 3 /var/log/condor/MasterLog /var/log/condor/StartLog").out
        message = f"{machine.name} has not joined the pool within {JOINS_WITHIN} s"
        yield error("setup-failed", message, fix, said.splitlines())
        return
    if int(slot[0]) < len(machine.gpus.cards):
        message = f"HTCondor sees {slot[0]} of the {len(machine.gpus.cards)} GPUs of {machine.name}"
        fix = "there: /usr/libexec/condor/condor_gpu_discovery -properties -diagnostic"
        yield warning("no-gpu-visible", message, fix)
    if with_docker and slot[1] != "true":
        message = f"HTCondor could not start its test container on {machine.name}"
        fix = "there: sudo -u condor docker run --rm hello-world"
        yield warning("no-container-runtime", message, fix)
