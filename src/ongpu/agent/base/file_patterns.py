"""Slurm's patterns for the names of logs, such as `slurm-%j.out`."""

import os
import pwd
import re
from typing import Dict, Match

_NO_TASK = "4294967294"  # what Slurm has for %a outside an array


def expand(pattern: str, env: Dict[str, str]) -> str:
    """Fill in a file name as Slurm does for a job's script. See "filename pattern" in sbatch(1)."""
    if "\\" in pattern:
        return re.sub(r"\\(.)", r"\1", pattern)
    job, task = env["SLURM_JOB_ID"], env.get("SLURM_ARRAY_TASK_ID", _NO_TASK)
    numbers = {"A": env.get("SLURM_ARRAY_JOB_ID", job), "a": task, "b": str(int(task) % 10)}
    numbers.update(J=job, j=job, n="0", t="0")
    names = {"N": env["SLURMD_NODENAME"], "s": "batch", "x": env["SLURM_JOB_NAME"], "%": "%"}

    def value(match: Match[str]) -> str:
        width, letter = match.groups()
        if letter in numbers:
            return numbers[letter].zfill(min(10, int(width or 0)))
        if letter == "u":
            return env.get("SLURM_JOB_USER") or pwd.getpwuid(os.getuid()).pw_name
        return names.get(letter, match.group())

    return re.sub(r"%(\d{0,9})(.)", value, pattern)
