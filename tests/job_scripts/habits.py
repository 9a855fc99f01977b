"""Job scripts, composed from the habits of those that people write."""

import random
from dataclasses import dataclass

NOTE = """\
import os, sys
names = "JOB_NAME NTASKS NNODES PROCID LOCALID CPUS_PER_TASK GPUS_ON_NODE MEM_PER_NODE ARRAY_TASK_ID"
names += " ARRAY_TASK_COUNT RESTART_COUNT NTASKS_PER_NODE"
seen = {name: os.environ.get("SLURM_" + name) for name in names.split()}
others = "MASTER_ADDR OMP_NUM_THREADS HF_HOME NODE_RANK PET_NNODES WORD MODULEPATH"
seen.update({name: os.environ.get(name) for name in others.split()})
seen["gpus"] = len([x for x in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if x])
top = os.environ["SLURM_SUBMIT_DIR"]
seen["folder"] = os.path.relpath(os.getcwd(), top) if os.getcwd().startswith(top) else "elsewhere"
os.makedirs(top + "/out", exist_ok=True)
with open("{}/out/{}.{}.{}".format(top, sys.argv[1], seen["ARRAY_TASK_ID"], seen["PROCID"]), "a") as f:
    print(sys.argv[2:], sorted(seen.items()), file=f)
"""
FILES = {
    "note.py": NOTE,
    "src/note.py": NOTE,
    "logs/kept": "",
    "src/logs/kept": "",
    "values.txt": "a 1\nb 2\nc 3\nd 4\n",
    "common.sh": "export WORD='from a sourced file'\nstage() { python3 note.py \"$@\"; }\n",
}
SHEBANGS = (
    "#!/bin/bash",
    "#!/bin/bash -e",
    "#!/bin/bash -l",
    "#!/usr/bin/env bash",
    "#! /bin/bash",
)
ONE_NODE = (
    "--gres=gpu:1 -c 2 --mem=300M",
    "--mem=300M",
    "-N1 --ntasks-per-node=2 --gpus-per-node=2 --mem-per-cpu=100M",
    "--nodes 1 -n 2 --gpus-per-task 1 --mem=300M",
    "-G 1 --cpus-per-gpu=2 --mem-per-gpu=300M",
)
TWO_NODES = (
    "-N 2 --ntasks-per-node=1 --gres=gpu:1 --mem=300M",
    "--ntasks=4 --gpus-per-task=1 --mem-per-cpu=100M",
    "-N2 -n4 --gres=gpu:2 -c2 --mem=300M",
)
LOGS = (
    "",
    "-o logs/%x-%A_%a.out",
    "--output=run_%8A.%a.log\n#SBATCH --error=logs/%u.%a.err",
    "-e only-%a.err",
    "-o /dev/null",
    "-o 'a log %%%a.txt' --open-mode=append",
)
OTHERS = (
    "-J 'a name'",
    "--job-name=fit   # shown in the queue",
    "--array=1-3%2",
    "-a 2,4",
    "--chdir=src",
    "--export=ALL,WORD=given",
    '--comment="mine, really"',
    "--requeue --signal=B:USR1@5",
    "--no-requeue",
    "--input=/etc/shells",
)
TOP = '"$SLURM_SUBMIT_DIR"'
LINES = (
    'python3 note.py plain "$@"',
    "srun python3 note.py step",
    'command="python3 note.py built --lr 0.1"\nsrun $command',
    "for seed in 1 2; do\n  python3 note.py loop $seed\ndone",
    f"cd {TOP}/src",
    f"source {TOP}/common.sh\nstage sourced",
    'echo "to stdout: $# $1"\necho to stderr >&2',
    "srun -N1 -n1 --overlap python3 note.py left &\nsrun -N1 -n1 --overlap python3 note.py right &\nwait",
    f'python3 note.py row $(sed -n "${{SLURM_ARRAY_TASK_ID:-1}}p" {TOP}/values.txt)',
    "export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}",
    'python3 note.py hosts "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | wc -l)"',
    'python3 note.py self "$(basename "$0")" "$(head -n 1 "$0")"',
    "path=$(scontrol show job $SLURM_JOB_ID | sed -n 's/^ *Command=\\([^ ]*\\).*/\\1/p' | head -n 1)\n"
    f'python3 note.py path "$(realpath --relative-to={TOP} "$path")"',
    'python3 note.py queue "$(squeue -h -j $SLURM_JOB_ID -o %j | sort -u)"',
    "python3 - <<'END'\nprint('$HOME stays')\nEND",
    'read -r first || true\npython3 note.py stdin "$first"',
    "ls no-such-file",
    "module list 2>&1 | head -n 1",
    # A trap acts once, since `scancel` may repeat itself for an array that is still starting.
    "trap 'trap true USR1; python3 note.py trapped' USR1\nscancel -b -s USR1 ${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}"
    "${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}\nsleep 1.5",
    "trap 'python3 note.py at-exit' EXIT",
    f"mkdir -p {TOP}/out\nexec > {TOP}/out/own$SLURM_ARRAY_TASK_ID.log",
    "sleep 300 &",
    "for n in 1 2; do srun -N1 -n1 -o step$SLURM_ARRAY_TASK_ID.txt echo $n; done",
    "(sleep 2; python3 note.py survived) &\ntrap true TERM\nsleep 0.3\nkill -- -$$\nwait || true",
    "trap 'trap true TERM; python3 note.py warned' TERM\nscancel -b -s TERM ${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}"
    "${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID} && sleep 1.5 && echo went on",
    "#SBATCH --gres=gpu:8",
)
ENDS = ("", "", "", "echo done", "exit 3", "false")


@dataclass(frozen=True)
class Case:
    script: str
    arguments: tuple[str, ...]


def compose(seed, has_two_nodes):
    draw = random.Random(seed)
    sizes = ONE_NODE + TWO_NODES if has_two_nodes else ONE_NODE
    asked = [draw.choice(sizes), "--time=3", draw.choice(LOGS), *draw.sample(OTHERS, 2)]
    draw.shuffle(asked)
    # A later `wait` would wait for what is left in the background.
    body = sorted(draw.sample(LINES, 6), key=lambda line: line == "sleep 300 &")
    lines = [draw.choice(SHEBANGS), *(f"#SBATCH {x}" for x in asked if x), "true", *body]
    script = "\n".join([*lines, draw.choice(ENDS), ""])
    return Case(script, draw.choice([(), ("two words", "--lr={x}", "$HOME")]))
