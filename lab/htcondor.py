"""HTCondor's configuration and daemons on a lab pool."""

from lab.gpus import CARDS
from lab.layout import Cluster, Node
from lab.nodes import on
from lab.shell import write
from lab.slurm import WRAPPER
from lab.software import APPTAINER

CLIENTS = ("condor_submit", "condor_q", "condor_rm", "condor_status")
# To the machine that the lab runs on.
HARMLESS = """
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
DISCARD_SESSION_KEYRING_ON_STARTUP = false
"""
COMMON = f"""{HARMLESS}
ENABLE_IPV6 = false
SEC_DEFAULT_AUTHENTICATION_METHODS = FS, CLAIMTOBE
SEC_DEFAULT_ENCRYPTION = OPTIONAL
SEC_DEFAULT_INTEGRITY = OPTIONAL
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
PERIODIC_EXPR_INTERVAL = 2
UPDATE_INTERVAL = 2
POLLING_INTERVAL = 2
STARTER_UPDATE_INTERVAL = 2
STARTER_INITIAL_UPDATE_INTERVAL = 1
PROCD_MAX_SNAPSHOT_INTERVAL = 2
JOB_DEFAULT_LEASE_DURATION = 20
CLAIM_WORKLIFE = 0
CLAIM_PARTITIONABLE_LEFTOVERS = false
UNUSED_CLAIM_TIMEOUT = 8
RUNBENCHMARKS = false
"""
EXECUTE = """
NUM_CPUS = 16
MEMORY = 64000
use feature : PartitionableSlot
# The dedicated scheduler may claim one slot too many, and then never gives its GPUs back.
START = State =!= "Claimed" || Activity =!= "Idle" || time() - EnteredCurrentActivity < 15
use policy : Hold_If_Memory_Exceeded
MACHINE_RESOURCE_INVENTORY_GPUs = /etc/condor/gpus
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES=/CUDA//
ENVIRONMENT_VALUE_FOR_UnAssignedGPUs = 10000
SINGULARITY = /etc/condor/apptainer
"""
# The nodes have no FUSE, so an image is unpacked.
APPTAINER_WRAPPER = f"""#!/bin/sh
export PATH=$PATH:/usr/bin:{APPTAINER}/bin APPTAINER_UNSQUASH=1 APPTAINER_NO_HTTPS=1
exec apptainer "$@"
"""
_CUDA_OF_DRIVER = {"470": "11.40", "535": "12.20", "580": "13.0"}


def configure(cluster: Cluster) -> None:
    for node in cluster.nodes:
        etc = node.files / "etc/condor"
        daemons = "MASTER" + " COLLECTOR NEGOTIATOR SCHEDD" * (node is cluster.login)
        own = f"CONDOR_HOST = {cluster.login.name}\nNETWORK_INTERFACE = {node.address}\n"
        own += f"DAEMON_LIST = {daemons}{' STARTD' * bool(node.gpus)}\n"
        if node is not cluster.login:
            own += f'DedicatedScheduler = "DedicatedScheduler@{cluster.login.name}"\n'
            own += "STARTD_ATTRS = $(STARTD_ATTRS) DedicatedScheduler\n"
        write(etc / "config.d/00-htcondor-9.0.config", "")
        write(etc / "config.d/99-lab.config", COMMON + own + EXECUTE * bool(node.gpus))
        for name in CLIENTS:
            write(node.files / "usr/local/bin" / name, WRAPPER, 0o755)
        if node.gpus:
            write(etc / "gpus", f"#!/bin/sh\ncat <<END\n{_discovered(node)}END\n", 0o755)
            write(etc / "apptainer", APPTAINER_WRAPPER, 0o755)


def _discovered(node: Node) -> str:
    """As `condor_gpu_discovery -properties -nested` prints it, for the stand-in's cards."""
    rows = (node.files / "etc/fake-nvml").read_text().splitlines()[1:]
    ids = [row[:12] for row in rows]
    memory, capability, name, driver = CARDS[node.gpu_type]
    common = f'Capability={capability.replace(" ", ".")}; DeviceName="{name}"; '
    common += f"DriverVersion={_CUDA_OF_DRIVER[driver[:3]]}; GlobalMemoryMb={memory};"
    each = "".join(f'{one.replace("-", "_")}=[ id="{one}"; ]\n' for one in ids)
    return f'DetectedGPUs="{", ".join(ids)}"\nCommon=[ {common} ]\n{each}'


def boot_lines(cluster: Cluster, node: Node) -> str:
    return (
        "install -d -o condor /run/condor /run/lock/condor\n"
        # With it, condor_ssh_to_job works for `nobody`. Debian puts it where it is not looked for.
        "mkdir -p /usr/lib/condor; ln -sf /usr/lib/libgetpwnam.so /usr/lib/condor/\n"
        "condor_master\n"
    )


def is_ready(cluster: Cluster) -> bool:
    slots = on(cluster.login.name, "condor_q >/dev/null; condor_status -af Machine").split()
    return set(slots) == {node.name for node in cluster.nodes if node.gpus}
