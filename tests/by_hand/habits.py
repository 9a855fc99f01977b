"""Habits of real projects. Each adds files and a line to the script, and has edits of its own."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import git, wheel, write


@dataclass
class Project:
    folder: Path
    web: object
    job: dict = field(default_factory=dict)
    arguments: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    requirements: dict = field(default_factory=dict)
    ignored: list = field(default_factory=list)

    def write(self, name, text):
        write(self.folder, {name: text})

    def show(self, expression):
        self.lines.append(f"seen.append(repr({expression}))")

    def read(self, name):
        self.show(f"open({name!r}).read() if os.path.exists({name!r}) else None")

    def pin(self, name, line):
        self.requirements[name] = line
        lines = ["--no-index", "--find-links wheels", *self.requirements.values()]
        self.write("requirements.txt", "\n".join(lines))

    def table(self, *keys):
        found = self.job
        for key in keys:
            found = found.setdefault(key, {})
        return found


# Each is called once with `None`, to set the project up, and then with a new value for each edit.
def module(project, value):
    project.write("lib/__init__.py", "")
    project.write("lib/model.py", f"WIDTH = {value!r}")
    if value is None:
        project.lines.append("from lib import model")
        project.show("model.WIDTH")


def config_by_its_full_path(project, value):
    project.write("conf/run.yaml", f"lr: {value}")
    if value is None:
        project.arguments.append("--config={project}/conf/run.yaml")
        project.show("open(option('config')).read()")


def ignored_override(project, value):
    if value is None:
        project.ignored.append("local.json")
        project.read("local.json")
    elif value % 3:
        project.write("local.json", f'{{"lr": {value}}}')
    else:
        (project.folder / "local.json").unlink(missing_ok=True)


def ignored_folder(project, value):
    project.write(f"shards/{value and value % 2}.txt", str(value))
    if value is None:
        project.ignored.append("shards/")
        project.show("[open(x).read() for x in sorted(glob.glob('shards/*.txt'))]")


def checkpoint_of_an_earlier_run(project, value):
    project.write("ongpu-runs/old/ckpt.pt", f"weights {value}")
    if value is None:
        project.ignored.append("ongpu-runs/")
        project.arguments.append("--resume=ongpu-runs/old/ckpt.pt")
        project.show("os.path.exists(option('resume')) and open(option('resume')).read()")


def variable(project, value):
    if value is None:
        project.show("os.environ.get('SEED', 'default')")
    elif value % 3:
        project.variables["SEED"] = str(value)
    else:
        project.variables.pop("SEED", None)


def python_path(project, value):
    project.write("vendor/extra.py", f"VALUE = {value!r}")
    if value is None:
        project.variables["PYTHONPATH"] = "{project}/vendor"
        project.lines.append("import extra")
        project.show("extra.VALUE")


def pinned_package(project, value):
    if value is None:
        for version in range(3):
            wheel(project.folder / "wheels", "tiny", f"1.{version}")
        project.lines.append("import tiny")
        project.show("tiny.VERSION")
    project.pin("tiny", f"tiny==1.{(value or 0) % 3}")


def installs_as_it_runs(project, value):
    if value is None:
        for version in range(3):
            wheel(project.folder / "wheels", "late", f"1.{version}")
        project.pin("late", "late==1.0")
        words = (
            "[sys.executable, '-m', 'pip', 'install', '-q', '--no-index', '-f', 'wheels', wanted]"
        )
        project.lines += [
            "wanted = open('wanted.txt').read()",
            f"wanted and subprocess.run({words}, check=True)",
            "import late",
        ]
        project.show("late.VERSION")
    project.write("wanted.txt", f"late==1.{value % 3}" if value and value % 2 else "")


def prepared_data(project, value):
    if value is None:
        project.job["prepare"] = "bash prep.sh"
        project.write("prep.sh", "python3 tok.py && cat corpus.txt >> tokens.txt")
        project.read("tokens.txt")
    part = value % 4 if value else None
    if part in (None, 0):
        reads = "str(os.path.exists('more.txt')) + os.environ.get('VOCAB', '')"
        project.write("tok.py", f"import os\nopen('tokens.txt', 'w').write('{value} ' + {reads})")
    if part in (None, 1):
        project.write("corpus.txt", f"corpus {value}")
    if part == 2:
        project.write("more.txt", "")
    if part == 3:
        project.variables["VOCAB"] = str(value)


def generated_code(project, value):
    project.write("gen.py", f"open('generated.py', 'w').write('MADE = {value}')")
    if value is None:
        wheel(project.folder / "wheels", "leaf", "1.0")
        project.pin("leaf", "leaf")
        project.write("build.sh", "python gen.py")
        project.table("environment")["post_install"] = ["bash build.sh"]
        project.lines.append("import generated")
        project.show("generated.MADE")


def input_that_it_rewrites(project, value):
    write(project.folder.parent, {"set/x.txt": f"rows {value}"})
    if value is None:
        project.table("data")["set"] = {"path": "../set", "writable": True}
        project.read("set/x.txt")
        project.lines.append("open('set/x.txt', 'a').write(' normalised')")


def download(project, value):
    project.web.files[f"/{project.folder.parent.name}/labels.csv"] = f"labels {value}".encode()
    if value is None:
        url = f"{project.web.url}/{project.folder.parent.name}/labels.csv"
        project.table("data")["labels.csv"] = url
        project.read("labels.csv")


def branch(project, value):
    other = project.folder.parent / "models"
    write(other, {"card.txt": f"model {value}"})
    if value is None:
        git(other, "init", "-qb", "main")
        project.table("data")["models"] = {"git": str(other), "ref": "main"}
        project.read("models/card.txt")
    git(other, "add", ".")
    git(other, "commit", "-qm", "a change")


def asks_git(project, value):
    if value is None:
        for words in ("rev-parse HEAD", "rev-parse --abbrev-ref HEAD", "describe --always --dirty"):
            project.show(f"subprocess.check_output('git {words}'.split())")
        return
    if value % 2:
        git(project.folder, "checkout", "-qb", f"try-{value}")
    git(project.folder, "add", ".")
    git(project.folder, "commit", "-qm", "work", "--allow-empty")


def output_link(project, value):
    disk = project.folder.parent / "disk"
    if value is None:
        disk.mkdir()
        os.symlink(disk, project.folder / "artifacts")
        project.lines.append("os.makedirs('artifacts', exist_ok=True)")
        project.show("os.listdir('artifacts')")
    else:
        shutil.rmtree(disk)
        write(disk, {f"{value}.txt": ""})


HABITS = (
    *(module, config_by_its_full_path, ignored_override, ignored_folder, variable, python_path),
    *(checkpoint_of_an_earlier_run, pinned_package, installs_as_it_runs, prepared_data),
    *(generated_code, input_that_it_rewrites, download, branch, asks_git, output_link),
)
