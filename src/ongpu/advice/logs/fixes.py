"""Choose and fill in a rule's fix, so that it suits the run that failed."""

import re
from dataclasses import dataclass
from shlex import quote

from ongpu.advice.logs.rules import Rule


@dataclass(frozen=True)
class Setting:
    """What a run had. The defaults are for a log file that belongs to no run."""

    facts: frozenset[str] = frozenset()  # as `rules.toml` lists them
    site: str = ""
    environment: str = ""  # what `use` or `image` names
    listed_in: str = "`packages`"


OF_A_JOB_SCRIPT = Setting(frozenset({"script"}))  # to which ongpu's own options do not apply


def fix_of(rule: Rule, detail: str, setting: Setting) -> str:
    fitting = (text for when, text in rule.fix_if.items() if set(when.split()) <= setting.facts)
    fix = re.sub(
        r"\{install ((?:\{\}|[^{}])+)\}",
        lambda match: _installing(match[1].replace("{}", detail).split(), setting),
        next(fitting, rule.fix),
    )
    names = {
        "": detail,
        "site": setting.site,
        "environment": setting.environment,
        "listed_in": setting.listed_in,
    }
    return re.sub(r"\{(\w*)\}", lambda match: names.get(match[1], match[0]), fix)


def _installing(pins: list[str], setting: Setting) -> str:
    named, typed = " and ".join(pins), " ".join(map(quote, pins))
    if "built" in setting.facts:
        return f"put {named} in {setting.listed_in}"
    if "image" in setting.facts:
        return f"take an image that has {named}, or list the packages in place of `image`"
    if "use" in setting.facts:
        return f"on {setting.site}, with {setting.environment} activated: pip install {typed}"
    if "unlisted" in setting.facts:
        return f"list the script's packages in requirements.txt, with {named}"
    return f"in the job's environment: pip install {typed}"
