"""What holds on every kind of site."""

import json
import os
import signal
import subprocess
import uuid

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from lab import control, nodes
from lab.layout import BETA, H1, POOL, TOWER
from tests import layout
from tests.conftest import SITES, TWIN
from tests.layout import GATE
from tests.support import until

ALL = [*SITES, "fake-slurm", pytest.param("slow-slurm", marks=TWIN)]
pytestmark = pytest.mark.parametrize("anywhere", ALL, indirect=True)

ECHO = """
    import json, os, sys
    report = {"words": sys.argv[1:], "value": os.environ["VALUE"], "here": os.listdir("files")}
    print(json.dumps(report))
    open("made " + os.listdir("files")[0], "w").close()
"""
# Prints, and then waits for a file that the test makes.
GATED = f"""
    import os, sys, time
    sys.stderr.write("10%\\r50%")
    print("waiting")
    while not os.path.exists("{GATE}"):
        time.sleep(0.05)
    print("done")
"""
AWKWARD = st.text(st.sampled_from(" \t\n'\"$`\\;&|*?~#%!(){}<>=-aé日🙂"), max_size=12)


def scheduler_of(laptop):
    return laptop.cluster and laptop.cluster.scheduler


def processes_with(word):
    return subprocess.run(["pgrep", "-f", word], capture_output=True, text=True).stdout.split()


def test_streams_stay_apart_and_the_exit_status_is_the_jobs(anywhere):
    anywhere.write({"a.py": "import sys; print('out'); print('err', file=sys.stderr); sys.exit(3)"})
    done = anywhere("run", "a.py", status=3)
    assert done.stdout == "out\n"
    assert "\nerr\n" in done.stderr
    status = anywhere.json("wait", status=3)
    assert (status["state"], status["exit_code"], status["attempt"]) == ("failed", 3, 1)
    assert status["reason"] == "script-error"
    logs = anywhere("logs", status["id"][:4])
    assert (logs.stdout, logs.stderr) == ("out\n", "err\n")


def test_a_signal_gives_128_plus_its_number(anywhere):
    assert (
        anywhere.json("run", "sh", "-c", "echo hi; kill -SEGV $$", status=139)["exit_code"] == 139
    )


def test_output_is_live_and_ctrl_c_leaves_the_job_running(anywhere):
    anywhere.write({"a.py": GATED})
    client = anywhere.start("run", "a.py")
    assert client.stdout.readline() == b"waiting\n"
    said = b""
    while b"10%\r50%" not in said:
        said += os.read(client.stderr.fileno(), 4096)
    os.killpg(client.pid, signal.SIGINT)
    farewell = client.communicate()[1].decode()
    status = anywhere.json("status")
    assert (client.returncode, status["state"]) == (130, "running")
    assert f"ongpu logs -f {status['id']}" in farewell
    assert f"ongpu cancel {status['id']}" in farewell
    anywhere.release(status["id"])
    assert anywhere("logs", "-f").stdout == "waiting\ndone\n"


def test_a_large_log_arrives_whole(anywhere):
    anywhere.write({"a.py": "for n in range(400000): print(n, 'x' * 10)"})
    wanted = "".join(f"{n} xxxxxxxxxx\n" for n in range(400000))
    assert (anywhere("run", "a.py").stdout == wanted) is True
    assert (anywhere("logs").stdout == wanted) is True


def test_no_child_outlives_the_command(anywhere):
    mark = str(uuid.uuid4().int)[:9]
    script = f"(trap '' TERM; setsid sleep {mark} &); sleep {mark} & sleep 0.3"
    anywhere("run", "bash", "-c", script)
    assert processes_with(f"^sleep {mark}") == []


def test_cancel_stops_a_job_that_would_exit_0_and_keeps_its_outputs(anywhere):
    run = anywhere.detach("bash", "-c", "trap 'exit 0' TERM; touch kept; echo up; sleep 99 & wait")
    until(lambda: anywhere("logs", run).stdout)
    assert anywhere.refusal("clean", run)["code"] == "run-is-live"
    anywhere("clean", "--all", "--yes")
    anywhere("cancel", run)
    assert anywhere.json("wait", run, status=143)["state"] == "cancelled"
    anywhere("pull", run)
    assert os.listdir(anywhere.project / "ongpu-runs" / run) == ["kept"]


def test_outputs_are_what_it_made_or_changed(anywhere):
    anywhere.write({"ongpu.toml": "", "same.txt": "1", "sub/changed.txt": "1"})
    script = "printf 2 > changed.txt; mkdir -p a/b; printf 3 > a/b/new; ln -s $PWD/a/b/new last"
    run = anywhere.json("run", "bash", "-c", script, cwd="sub")
    folder = anywhere.project / "ongpu-runs" / run["id"]
    found = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    assert found == {"sub/changed.txt": "2", "sub/a/b/new": "3", "sub/last": "3"}
    assert (run["output_files"], run["unpulled_files"]) == (3, 0)
    assert os.listdir(anywhere.work(run["id"])) == ["sub"]
    assert (anywhere.project / "sub/changed.txt").read_text() == "1"


@settings(
    max_examples=5, suppress_health_check=list(HealthCheck), phases=[Phase.explicit, Phase.generate]
)
@given(st.lists(AWKWARD, min_size=6, max_size=12), AWKWARD)
@example(["", "--json", "a b", "$(touch x)", "\n#SBATCH -p no", "${lr}", "{other}"], "é '\"$HOME\n")
def test_awkward_text_arrives_unchanged(anywhere, words, value):
    name = f"f{value}"
    for old in anywhere.project.glob("files/*"):
        old.unlink()
    anywhere.write({"my script é.py": ECHO, f"files/{name}": ""})
    done = anywhere("run", f"--name={name}", "-e", f"VALUE={value}", "my script é.py", *words)
    assert json.loads(done.stdout) == {"words": words, "value": value, "here": [name]}
    status = anywhere.json("status")
    assert status["name"] == name
    assert os.listdir(anywhere.project / "ongpu-runs" / status["id"]) == [f"made {name}"]


def test_a_secret_reaches_the_job_and_shows_nowhere(anywhere):
    secret = f"s3cret '$é {uuid.uuid4().hex}"
    token, env = secret[-32:], {"TOKEN": secret}
    anywhere.write(
        {
            "a.py": "import os\nprint(os.environ['TOKEN'][::-1])\nexec(open('b.py').read())",
            "b.py": GATED,
        }
    )
    said = [
        anywhere("run", "--secret", "TOKEN", flag, "a.py", env=env) for flag in ("--dry-run", "-d")
    ]
    run = said[-1].stdout.strip()
    until(lambda: "waiting" in anywhere("logs").stdout)
    assert anywhere("logs").stdout.startswith(secret[::-1])
    said += [anywhere("status", "--json"), anywhere("ls", "--json")]
    assert token not in "".join(done.stdout + done.stderr for done in said)
    assert processes_with(token) == []
    if scheduler_of(anywhere) == "htcondor":
        records = anywhere.ssh("condor_q -long")
        assert (run in records, token in records) == (True, False)
    elif scheduler_of(anywhere) == "slurm":
        job = anywhere.json("status")["scheduler_id"]
        records = anywhere.ssh(f"scontrol show job {job}; scontrol write batch_script {job} -")
        assert run in records
        assert token not in records + anywhere.ssh(f"sacct -j {job} --env-vars")
    anywhere.release(run)
    anywhere("wait")
    assert anywhere.disk.holding(token) == []
    assert not any(token.encode() in data for data in layout.contents(anywhere.home).values())
    assert "export TOKEN" in anywhere.refusal("rerun")["fix"]


def test_it_never_runs_twice(anywhere):
    if scheduler_of(anywhere) == "htcondor":  # which would start an evicted job again
        run = anywhere.detach("bash", "-c", "echo once; touch kept; sleep 99")
        until(lambda: anywhere("logs").stdout)
        job = anywhere.json("status")["scheduler_id"]
        anywhere.ssh(f"condor_vacate_job {job}")
        status = anywhere.json("wait", status=143)
        assert (status["reason"], status["output_files"]) == ("preempted", 1)
        until(lambda: not anywhere.ssh(f"condor_q {job} -af JobStatus"))
        assert (anywhere.disk.record(run) / "events.log").read_text().count("Job executing") == 1
        return
    run = anywhere.json("run", "bash", "-c", "echo once | tee -a count")["id"]
    script = f"{anywhere.site_root or anywhere.root}/{layout.record(run)}/job.sh"
    if anywhere.cluster:
        start = "sbatch --wait" if scheduler_of(anywhere) else "sh"
        assert "ended" in anywhere.ssh(f"{start} {script} && echo ended")
    else:
        subprocess.run(["sh", script], check=True)
    assert ((anywhere.work(run) / "count").read_text(), anywhere("logs").stdout) == ("once\n",) * 2


def test_the_time_limit_holds_and_is_never_a_success(anywhere):
    run = anywhere.detach("--time", "2s", "bash", "-c", "trap 'exit 0' TERM; sleep 999 & wait")
    if anywhere.json("site show").get("scheduler") == "slurm":  # whose least limit is a minute
        job = anywhere.reaches(run, "running")["scheduler_id"]
        anywhere.ssh(f"scontrol update job={job} endtime=now+1seconds")
    status = anywhere.json("wait", status=143)
    assert (status["state"], status["reason"]) == ("failed", "time-limit")
    assert status["findings"][0]["fix"] == f"ongpu rerun {run} --time 4s"


@pytest.mark.heavy_on(BETA)
def test_a_lost_node_fails_the_run(anywhere):
    if anywhere.cluster is TOWER:
        pytest.skip("its one node has the scheduler too")
    run = anywhere.detach("bash", "-c", "echo $PPID; sleep 99")
    supervisor = int(until(lambda: anywhere("logs").stdout))
    node = anywhere.json("status")["node"]
    if not anywhere.cluster:
        os.kill(supervisor, signal.SIGKILL)
    else:
        nodes.stop(node)
    try:
        if anywhere.cluster is H1:
            assert anywhere.json("status")["state"] == "unknown"
            control.boot(node)
            control.wait_until_ready(H1)
        assert anywhere.json("wait", run, status=137)["reason"] == "node-failure"
    finally:
        if anywhere.cluster:
            control.boot(node)
            control.wait_until_ready(anywhere.cluster)
    assert anywhere("logs", run).stdout == f"{supervisor}\n"


def test_a_crash_brings_its_outputs_home(anywhere):
    run = anywhere.json("run", "bash", "-c", "mkdir -p a/b; echo 1 > a/b/c; kill -9 $$", status=137)
    assert (anywhere.project / "ongpu-runs" / run["id"] / "a/b/c").read_text() == "1\n"


def test_rerun_takes_the_old_code_and_from_takes_the_old_outputs(anywhere):
    anywhere.write(
        {
            "ongpu.toml": "command = 'sh a.sh {n}'\nparameters.n = 1",
            "a.sh": "echo old $1 | tee model",
        }
    )
    first = anywhere.json("run")["id"]
    anywhere.write({"a.sh": "echo new; cat model"})
    assert anywhere("rerun", "--set", "n=2 3").stdout == "old 2 3\n"
    assert anywhere("run", "--from", first).stdout == "new\nold 1\n"
    assert anywhere.json("status")["output_files"] == 0


def test_in_place_sends_nothing_and_clean_leaves_the_folder(anywhere):
    if anywhere.cluster is POOL:
        assert "do not see" in anywhere.refusal("run", "--in-place", "/scratch", "true")["message"]
        return
    anywhere("run", "true")
    (anywhere.root / "my code").mkdir(mode=0o777)
    (anywhere.root / "my code").chmod(0o777)
    (anywhere.root / "my code/a.py").write_text("open('made', 'w').write('1')")
    anywhere.write({"unsent.txt": "2"})
    done = anywhere("run", "--in-place", f"{anywhere.site_root or anywhere.root}/my code", "a.py")
    assert "sending" not in done.stderr
    assert [path.name for path in anywhere.pulled()] == ["made"]
    anywhere("clean", "--all")
    assert sorted(os.listdir(anywhere.root / "my code")) == ["a.py", "made"]
    assert anywhere.json("ls")["runs"] == []
