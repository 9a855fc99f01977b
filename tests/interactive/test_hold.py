"""A held shell: its terminals, its edits, and its end."""

import signal
import subprocess

from tests.interactive.terminals import PROMPT, ends_with, hold, terminal, typed
from tests.support import ONGPU, git, until


def outputs(laptop, run):
    folder = laptop.project / "ongpu-runs" / run
    return {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}


def test_a_closed_window_is_found_again_as_it_was(laptop):
    held = hold(laptop)
    shell = terminal(laptop, held)
    later = "until [ -e go ]; do sleep 0.1; done; echo late $((6 * 7)); touch said"
    typed(shell, f"KEPT=mine; echo early $((2 + 3)); {later}", "early 5")
    shell.kill(signal.SIGKILL)
    laptop("shell", held, "--", "sh", "-c", "touch go; until [ -e said ]; do sleep 0.1; done")
    again = terminal(laptop, held)
    again.expect(r"(?s)was cut off.*early 5.*late 42")
    typed(again, "echo [$KEPT]", r"\[mine\]")
    beside = terminal(laptop, held)  # it takes no terminal that is in use
    typed(beside, "echo [$KEPT]; exit 3", r"\[\]")
    again.sendline("exit 4")
    assert (ends_with(beside), ends_with(again)) == (3, 4)
    assert "still holds" in again.before
    assert laptop.json("status", held)["state"] == "running"


def test_a_client_that_answers_no_more_gives_up_its_terminal(laptop):
    held = hold(laptop)
    asleep = terminal(laptop, held)
    typed(asleep, "KEPT=mine; echo $((6 * 7)); sleep 1; yes | head -c 9000000; echo", "42")
    asleep.kill(signal.SIGSTOP)
    awake = terminal(laptop, held)
    awake.searchwindowsize = 2000
    awake.expect("was cut off")
    typed(awake, "echo [$KEPT]", r"\[mine\]")
    asleep.searchwindowsize = 2000
    asleep.kill(signal.SIGCONT)
    asleep.expect("gone on in another terminal")
    laptop("cancel", held)
    awake.expect("was cancelled")
    assert ends_with(awake) != 0


def test_edits_reach_the_shell_and_the_nodes_own_stay(laptop):
    names = ("early", "late", "both", "gone", "theirs")
    laptop.write({".gitignore": "ignored\n", **{f"{name}.py": "old\n" for name in names}})
    git(laptop.project, "init")
    held = hold(laptop)
    laptop.reaches(held, "running")
    laptop.write({"early.py": "new\n"})  # while no terminal is open
    shell = terminal(laptop, held)
    typed(shell, "echo node | tee both.py theirs.py >/dev/null; echo [$(cat early.py)]", r"\[new\]")
    (laptop.project / "gone.py").unlink()
    (laptop.project / "theirs.py").unlink()
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70 + "\n"
    laptop.write({"both.py": "laptop\n", "ignored": "x", "id_ed25519": key, "late.py": "new\n"})
    laptop.write({"tools/z.sh": "echo it $((6 * 7))\n"})
    (laptop.project / "tools/z.sh").chmod(0o755)
    shell.expect("both.py was changed on the node too")
    shell.sendline("until [ -x tools/z.sh ]; do sleep 0.1; done; tools/z.sh; echo * $(cat *.py)")
    shell.expect(r"it 42\s+both.py early.py late.py theirs.py tools node new new node")
    shell.sendline("exit")
    assert ends_with(shell) == 0
    laptop("cancel", held)
    laptop("pull", held)
    assert outputs(laptop, held) == {"both.py": "node\n", "theirs.py": "node\n"}
    assert (laptop.project / "both.py").read_text() == "laptop\n"


def test_no_edit_reaches_a_training(laptop):
    laptop.write({"a.txt": "old\n"})
    run = laptop.detach("sleep", "999")
    laptop.reaches(run, "running")
    laptop.write({"a.txt": "new\n"})
    assert laptop("shell", run, "--", "cat", "a.txt").stdout == "old\n"


def test_one_command_in_a_live_run(laptop):
    laptop.write({"a.py": "import os, sys; print(os.environ['WORD'], sys.argv[1:]); sys.exit(3)"})
    run = laptop.detach("-e", "WORD=own", "sleep", "999")
    done = laptop("shell", run, "--", "a.py", "$HOME; x", "--", "-d", status=3)
    assert done.stdout == "own ['$HOME; x', '--', '-d']\n"
    every_byte = bytes(range(256)) * 4000
    words = [ONGPU, "shell", run, "--", "cat"]
    assert subprocess.check_output(words, input=every_byte, env=laptop.env) == every_byte
    assert "ongpu run COMMAND" in laptop("shell", "--", "ls", status=125).stderr
    assert "options cannot" in laptop("shell", "-d", run, status=125).stderr


def test_it_ends_when_idle_and_not_while_something_runs(laptop):
    held = hold(laptop, "--stop-if-idle", "5s")
    background = "sh -c 'sleep 8; echo done > result' >/dev/null 2>&1 &"
    laptop("shell", held, "--", "sh", "-c", background)
    shell = terminal(laptop, held)
    shell.expect(PROMPT)
    shell.sendline("python3")  # a prompt that is left open is no work
    shell.expect("GPUs are given back")
    assert ends_with(shell) != 0
    assert outputs(laptop, held) == {"result": "done\n"}
    assert laptop.json("status", held)["state"] == "succeeded"


def test_ls_reminds_of_it(laptop, fit_gpus):
    fit_gpus("v100")
    held = hold(laptop)
    laptop.reaches(held, "running")
    listed = laptop("ls")
    assert "running (held)" in listed.stdout
    assert f"{held} has held 1 GPU on local" in listed.stderr
    assert f"for 1h\n    fix: to work there: ongpu shell {held}" in listed.stderr
    laptop("cancel", held)
    assert "held" not in laptop("ls").stderr


def test_a_run_that_crashed_before_any_output_gets_a_shell(laptop):
    laptop.write({"a.py": "{}['label']"})
    run = laptop.json("run", "a.py", status=1)["id"]
    held = laptop("shell", "--yes", "-d", run).stdout.strip()
    laptop.reaches(held, "running")
    assert laptop("shell", held, "--", "cat", "a.py").stdout.strip() == "{}['label']"


def test_why_a_run_waits_behind_the_users_own_shell(laptop, fit_gpus):
    fit_gpus("a100")
    held = hold(laptop)
    run = laptop.detach("echo", "through")
    until(lambda: laptop.json("status", run)["obstacle"])
    found = laptop.json("why", run)["findings"][-1]
    assert found["message"] == f"your own runs have GPUs on local: {held}"
    assert f"ongpu rerun {run} --in {held}" in found["fix"]
    laptop("cancel", run)
    assert laptop("rerun", run, "--in", held).stdout == "through\n"


def test_an_ended_run_is_offered_again(laptop, wheels):
    train = "import tiny; open('saved', 'w').write(tiny.VERSION); raise SystemExit(2)"
    laptop.write({"requirements.txt": "tiny==1.0", "train.py": train, "b.txt": "old", "c.txt": ""})
    run = laptop.detach("-e", "WORD=own", "train.py")
    laptop.reaches(run, "failed")
    laptop.write({"requirements.txt": "", "b.txt": "new", "added": ""})
    assert f"--yes {run}" in laptop("shell", run, status=125).stderr
    declined = terminal(laptop, run)
    declined.expect("Start a shell")
    declined.sendline("n")
    assert (ends_with(declined), len(laptop.json("ls")["runs"])) == (125, 1)
    shell = terminal(laptop, run)
    shell.expect("Start a shell")
    shell.sendline("y")
    shell.expect(PROMPT)
    laptop.write({"c.txt": "later"})
    shell.sendline("until [ -s c.txt ]; do sleep 0.1; done; python -c 'import tiny' && ls -m")
    shell.expect(r"a.py, b.txt, c.txt, requirements.txt, saved, train.py")
    typed(shell, "echo $WORD $(cat saved b.txt c.txt); exit", "own 1.0oldlater")
    assert ends_with(shell) == 0
