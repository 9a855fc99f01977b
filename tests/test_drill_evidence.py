"""The drill puts a cancellation down to Slurm only where the controller's log shows it."""

from drill.slurm_faults import cancelled_as_a_duplicate

# From Slurm 24.11, just after its controller had been killed.
LOG = """\
[2027-01-04T15:12:03.486] _slurm_rpc_submit_batch_job: JobId=56 InitPrio=1 usec=424
[2027-01-04T15:12:03.604] _slurm_rpc_submit_batch_job: JobId=57 InitPrio=1 usec=419
[2027-01-04T15:12:06.012] sched: Allocate JobId=56 NodeList=b1 #CPUs=1 Partition=gpu
[2027-01-04T15:12:06.013] sched: Allocate JobId=57 NodeList=b1 #CPUs=1 Partition=gpu
[2027-01-04T15:12:06.022] _slurm_rpc_requeue: Requeue of JobId=57 returned an error: Requested operation is presently disabled
[2027-01-04T15:12:06.026] _slurm_rpc_kill_job: REQUEST_KILL_JOB JobId=57 uid 0
[2027-01-04T15:12:06.033] drain_nodes: node b1 state set to DRAIN
[2027-01-04T15:12:06.033] error: Duplicate jobid on nodes b1, set to state DRAIN
"""


def test_only_that_job_and_only_root_s_cancellation():
    assert "REQUEST_KILL_JOB JobId=57" in cancelled_as_a_duplicate(LOG, "57")
    assert not cancelled_as_a_duplicate(LOG, "56")
    assert not cancelled_as_a_duplicate(LOG, "5")
    assert not cancelled_as_a_duplicate(LOG.replace("uid 0", "uid 2000"), "57")
    assert not cancelled_as_a_duplicate(LOG.rpartition("error: Duplicate")[0], "57")


def test_a_later_job_with_that_id_is_another_job():
    assert not cancelled_as_a_duplicate(LOG + LOG.splitlines(True)[1], "57")
