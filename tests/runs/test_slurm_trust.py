"""On Slurm a run is never lost, never runs twice, and is reported rightly."""

import os
import signal
import subprocess

import pytest

from tests.layout import UNTIL_RELEASED
from tests.support import until

pytestmark = pytest.mark.lab

COUNT = ("bash", "-c", "echo once >> count")
HOLD = ("bash", "-c", f"echo up; {UNTIL_RELEASED}; touch model")
TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"


def ran_once(laptop):
    (run,) = laptop.json("ls")["runs"]
    assert laptop.json("wait", run["id"])["scheduler_id"].isdigit()
    return (laptop.work(run["id"]) / "count").read_text() == "once\n"


def test_a_banner_with_digits_is_not_taken_for_the_job_id(beta):
    beta.fault("sbatch", 'echo "--> Checking allocation 2026"; echo 77; /usr/bin/sbatch "$@"')
    run = beta.json("run", "-d", "--option=--hold", "true")
    assert beta.ssh(f"squeue -h -n {run['id']} -o %i").strip() == run["scheduler_id"]


def test_sbatch_queues_the_job_and_then_reports_failure(cluster):
    cluster.fault("sbatch", f'/usr/bin/sbatch "$@" >/dev/null; {TIMED_OUT}')
    before = cluster.calls().count("sbatch")
    cluster("run", *COUNT)
    assert ran_once(cluster)
    assert cluster.calls().count("sbatch") == before + 2  # a trial, and the submission


def test_a_failed_sbatch_that_queued_nothing_leaves_nothing(beta):
    beta.fault("sbatch", TIMED_OUT)
    assert beta.refusal("run", "true")["code"] == "submit-failed"
    assert beta.json("ls")["runs"] == []


def test_with_no_answer_at_all_the_run_is_kept_and_found_later(beta):
    beta.fault("sbatch", f'/usr/bin/sbatch --hold "$@" >/dev/null; {TIMED_OUT}')
    silence = beta.fault("squeue", "exit 1")
    assert beta.refusal("run", *COUNT)["code"] == "scheduler-unreachable"
    assert beta.json("status")["state"] == "unknown"
    silence.unlink()
    status = beta.reaches(beta.json("status")["id"], "queued")
    beta.ssh(f"scontrol release {status['scheduler_id']}")
    assert ran_once(beta)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_client_is_killed_in_mid_submit(beta, number):
    beta.fault(
        "sbatch",
        '[ $1 = --test-only ] && exit; touch ~/.lab/inside; sleep 2; exec /usr/bin/sbatch "$@"',
    )
    client = beta.start("run", *COUNT)
    until((beta.site_home / ".lab/inside").exists)
    os.killpg(client.pid, number)
    assert b"nothing was submitted" not in client.communicate()[1]
    assert beta.json("status")["state"] != "failed"
    assert ran_once(beta)


def test_ctrl_c_before_submission_submits_nothing(beta):
    def is_building():
        return subprocess.call(["pgrep", "-f", mark], stdout=subprocess.DEVNULL) == 0

    mark = f"building-{os.urandom(4).hex()}"
    setup = f"import os; os.system('sleep 300; : {mark}')"
    beta.write({"requirements.txt": "-e .", "setup.py": setup})
    client = beta.start("run", "true")
    while b"installing" not in client.stderr.readline():
        assert client.poll() is None
    until(is_building)
    os.killpg(client.pid, signal.SIGINT)
    assert b"nothing was submitted" in client.communicate()[1]
    assert (client.returncode, beta.json("ls")["runs"]) == (130, [])
    until(lambda: not is_building())


@pytest.mark.parametrize(
    ("option", "code"),
    [
        ("--partition=nope", "bad-account-or-partition"),
        ("--account=nope", "bad-account-or-partition"),
        ("--gpus=5", "impossible-request"),
    ],
)
def test_slurms_refusal_is_shown_and_leaves_nothing(alpha, option, code):
    refusal = alpha.refusal("run", "--force", option, "true")
    assert (refusal["code"], "sbatch: error" in refusal["evidence"][0]) == (code, True)
    assert alpha.json("ls")["runs"] == []


def test_the_request_is_what_slurm_records(cluster):
    kind = cluster.cluster.compute[0].gpu_type
    asked = [
        f"--gpus={kind.upper()}:2",
        "--cpus=3",
        "--memory=5G",
        "--time=90m",
        f"--constraint={kind}|k20" if kind == "a100" else "--constraint=v100",
    ]
    asked += ["--notify=me@example.org", "--option=--comment='a b'", "--option=--hold"]
    job = cluster.json("run", "-d", *asked, "true")["scheduler_id"]
    record = cluster.ssh(f"scontrol show job {job}")
    for part in (
        f"gpu:{kind}:2",
        "CPUs/Task=3",
        "MinMemoryNode=5G",
        "TimeLimit=01:30:00",
        "Requeue=0",
    ):
        assert part in record
    assert "MailUser=me@example.org MailType=END,FAIL" in record
    assert "Comment=a b" in record


def test_a_gpu_type_finds_its_partition(beta):
    status = beta.json("run", "--gpus", "k20:1", "true")
    assert (status["node"], status["request"]["partition"] in ("old", "mixed")) == ("b2", True)


def test_a_queued_run_says_why_and_when_and_starts_once_gpus_are_released(beta):
    first = beta.detach("--gpus", "4", "--time", "10m", *HOLD)
    beta.reaches(first, "running")
    client = beta.start("run", "--time", "5m", "true")
    while b"expected to start in" not in (line := client.stderr.readline()):
        assert client.poll() is None
    assert b"waiting for GPUs, CPUs or memory to come free (Resources)" in line
    beta.release(first)
    assert client.wait() == 0


def test_a_queued_run_is_cancelled_even_when_slurm_cannot_be_told(beta):
    status = beta.json("run", "-d", "--option=--hold", *COUNT)
    beta.fault("scancel", "exit 1")
    assert "did not take" in beta("cancel", status["id"]).stderr
    beta.ssh(f"scontrol release {status['scheduler_id']}")
    until(lambda: not beta.ssh(f"squeue -h -n {status['id']}"))
    assert beta.json("status")["state"] == "cancelled"
    assert not (beta.work(status["id"]) / "count").exists()
    again = beta.json("run", "sh", "-c", "echo once > count")["id"]
    assert (beta.work(again) / "count").exists()


def test_scancel_by_hand_is_a_cancellation(cluster):
    run = cluster.detach(*HOLD)
    cluster.ssh(f"scancel {cluster.reaches(run, 'running')['scheduler_id']}")
    status = cluster.json("wait", status=143)
    assert (status["state"], status["detail"]) == (
        "cancelled",
        "its job was removed outside ongpu",
    )


def test_a_run_is_reported_rightly_after_squeue_forgot_it_and_with_no_sacct(beta):
    run = beta.detach("bash", "-c", "exit 7")
    until(lambda: not beta.ssh(f"squeue -h -t all -n {run}"), 120)
    before = beta.calls()
    status = beta.json("status")
    assert (status["state"], status["exit_code"]) == ("failed", 7)
    assert beta.calls() == before


@pytest.mark.heavy
def test_a_job_that_slurm_must_kill_at_its_limit(beta):
    run = beta.detach("bash", "-c", "trap '' TERM; sleep 999")
    beta.ssh(
        f"scontrol update job={beta.reaches(run, 'running')['scheduler_id']} endtime=now+1seconds"
    )
    assert beta.json("wait", status=137)["reason"] == "time-limit"


def test_too_much_memory_is_named(alpha):
    alpha.write({"a.py": "import time; x = b'1' * 400_000_000; time.sleep(60)"})
    assert (
        alpha.json("run", "--memory", "100M", "a.py", status=None)["reason"] == "host-out-of-memory"
    )


def test_a_second_laptop_has_the_same_runs(beta, second_laptop):
    finishing, doomed = beta.detach(*HOLD), beta.detach(*HOLD)
    second_laptop("site", "add", "other-name", "--ssh", "beta", "--root", beta.site_root)
    assert [run["id"] for run in second_laptop.json("ls")["runs"]] == [finishing, doomed]
    assert second_laptop.json("status")["id"] == doomed
    second_laptop("cancel", doomed[:-1])
    beta.release(finishing)
    assert second_laptop("logs", "-f", finishing).stdout == "up\n"
    second_laptop("pull", finishing)
    assert (second_laptop.project / "ongpu-runs" / finishing / "model").exists()
    assert beta.json("status", doomed)["state"] == "cancelled"


def test_from_brings_outputs_from_another_site(beta):
    first = beta.json("run", "--on", "local", "bash", "-c", "mkdir d; echo 1 > d/m; ln -s d/m last")
    assert beta("run", "--from", first["id"], "cat", "last").stdout == "1\n"
