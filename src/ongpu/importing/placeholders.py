"""Warn of the placeholders that a template leaves for its reader to fill in."""

import re

from ongpu.importing.imported import Imported
from ongpu.model.findings import warning

_PLACEHOLDER = re.compile(
    r"(?<!<)<[A-Za-z](?:[\w@. /-]*\w)?>"
    r"|/(?:full/)?path/to/[\w./-]*"
    r"|(?<![\w$])(?<!\$\{)(?i:your[_.-]?(?:e-?mail|account|project|user|name|env|group|alloc|net|part)"
    r"[\w@.-]*+)(?!=)"
    r"|[\w.-]+@(?:example|domain)\.\w+"
    r"|\b(?:CHANGE_?ME|REPLACE_?ME|[Xx]{4,})\b"
)


def note(text: str, imported: Imported) -> None:
    names: dict[str, None] = {}
    for line in text.split("\n"):
        if re.match(r"\s*#(?!SBATCH)|\s*echo ", line):
            continue
        code = re.sub(r"\s#.*", "", line)
        if not re.match(r"#SBATCH|\s*(export +)?\w+ ?=", line):  # as in --token "<unk>"
            code = re.sub(r"""(["'])<\w+>\1""", "", code)
        names |= dict.fromkeys(_PLACEHOLDER.findall(code))
    if not names:
        return
    where = "the script" if imported.is_the_script else "the job file"
    message = f"these look like placeholders that were never filled in: {', '.join(names)}"
    imported.findings.append(warning("not-imported", message, f"write your own in {where}"))
    if _PLACEHOLDER.search(address := imported.more.get("notify", "")):
        del imported.more["notify"]
        imported.leave(address, "no mail goes to a placeholder; set `notify` to your own address")
