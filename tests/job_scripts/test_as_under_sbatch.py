"""A job script gives the files and the exit status under ongpu that it gives under plain sbatch."""

import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.layout import ALPHA, BETA
from tests.job_scripts.habits import FILES, compose
from tests.support import write

pytestmark = pytest.mark.lab


def made_in(folder, given, job):
    """The new files, with the job's id taken out of their names."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_text() for path in paths}
    return {
        re.sub(rf"(?<=[-_])0*{job}(?=[._])", lambda at: "#" * (len(at[0]) - len(job) + 1), name): (
            re.sub(r"\S*/slurm_script|slurmstepd-\w+|JOB \d+ ON .*", "", text)
        )
        for name, text in found.items()
        if name not in given
    }


def by_hand(site, seed, files, arguments):
    folder = site.root / f"by-hand-{seed}"
    write(folder, files)
    subprocess.run(["chown", "-R", f"--reference={site.root}", folder], check=True)
    # The lab's wrapper of sbatch is a dash script, which would drop the function `module`.
    line = f"cd {site.site_root}/{folder.name}; /usr/bin/sbatch --parsable --wait job.sbatch"
    job, status = site.ssh(
        shlex.join(["bash", "-lc", f"{line} {shlex.join(arguments)}; echo $?"])
    ).split()
    return int(status), made_in(folder, files, job)


def under_ongpu(site, seed, files, arguments, imports):
    site.write({f"{seed}/{name}": text for name, text in files.items()})
    subprocess.run(["git", "init", "-q"], cwd=site.project / str(seed), check=True)
    if imports:
        site("import", "job.sbatch", "--", *arguments, cwd=str(seed))
    done = site("run", *(() if imports else ("job.sbatch", *arguments)), status=None, cwd=str(seed))
    assert "submitted" in done.stderr, done.stderr
    status = site.json("status", cwd=str(seed))
    job = status["scheduler_id"].partition("_")[0]
    return done.returncode, made_in(site.project / f"{seed}/ongpu-runs/{status['id']}", files, job)


def compare(site, seeds):
    def both(seed):
        case = compose(seed, has_two_nodes=site.cluster is ALPHA)
        files = FILES | {"job.sbatch": case.script}
        with ThreadPoolExecutor(1) as beside:
            theirs = beside.submit(by_hand, site, seed, files, case.arguments)
            ours = under_ongpu(site, seed, files, case.arguments, imports=seed % 3 == 0)
        (status, made), (their_status, they_made) = ours, theirs.result()
        assert made or they_made or "/dev/null" in case.script
        names = [name for name in made | they_made if made.get(name) != they_made.get(name)]
        differences = [f"{name}: {made.get(name)!r}, not {they_made.get(name)!r}" for name in names]
        if status != their_status:
            differences.append(f"status {status}, not {their_status}")
        return "\n".join([f"seed {seed}:", case.script, *differences]) if differences else ""

    with ThreadPoolExecutor(3) as pool:
        differences = "\n\n".join(filter(None, pool.map(both, seeds)))
    if differences:
        pytest.fail(differences, pytrace=False)


def test_composed_scripts(cluster):
    compare(cluster, range(3) if cluster.cluster is BETA else range(3, 6))


@pytest.mark.heavy
@pytest.mark.parametrize("first", range(10, 100, 30))
def test_many_composed_scripts(cluster, first):
    compare(cluster, range(first, first + 30))
