"""Turn an sbatch script or an HTCondor submit file into a job file. Nothing in it is run."""

import re
from collections.abc import Sequence
from pathlib import Path

from ongpu.importing import condor, placeholders, sbatch
from ongpu.importing.imported import Imported
from ongpu.model.findings import refuse, warning
from ongpu.model.text import decode, insist_on_unicode, read_small

MOST_LINES, LONGEST_LINE = 2000, 10_000


def read(path: Path, arguments: Sequence[str] = ()) -> Imported:
    data = read_small(path, "bad-option")
    text = decode(data)
    if "\0" in text:
        text = ""
    imported = Imported()
    if text.count("\n") > MOST_LINES or max(map(len, text.split("\n"))) > LONGEST_LINE:
        size = f"over {MOST_LINES:,} lines, or one of over {LONGEST_LINE:,} characters"
        raise refuse("bad-option", f"{path} has {size}", "import a copy with only its directives")
    insist_on_unicode(text, str(path), "bad-option")
    uses_slurm = re.search(r"(?im)^\s*(#+\s*SBATCH|(srun|salloc) +-)", text)
    if uses_slurm or text.lstrip().startswith("#!"):
        if b"\r\n" in data:
            message = (
                "the script has Windows line endings, so sbatch would refuse it; ongpu ignores them"
            )
            imported.findings.append(warning("windows-line-endings", message))
        sbatch.read(text, [str(path), *arguments], imported)
    elif re.search(r"(?im)^\s*(queue\b|executable\s*=)", text):
        if arguments:
            message = f"{path} is an HTCondor submit file, which takes no arguments"
            raise refuse("bad-option", message, "write them in its `arguments`")
        condor.read(text, imported)
    else:
        message = f"{path} is neither an sbatch script nor an HTCondor submit file"
        raise refuse(
            "bad-option", message, "give a file with #SBATCH or srun lines, or with `queue`"
        )
    placeholders.note(text, imported)
    if not imported.is_the_script:
        imported.note_a_missing_environment()
    imported.check()
    return imported
