"""Search for the day and the Python on which a list resolves, has wheels, and fits the card."""

import datetime
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ongpu.advice import frameworks, tables
from ongpu.advice.fitting import Fitting, Wish
from ongpu.agent.envs import installed
from ongpu.agent.probes.package_names import providers
from ongpu.environments.inferred import at_a_commit, main_branch_in
from ongpu.environments.lists.names import identity, name_of
from ongpu.environments.needs import Clues, Needs
from ongpu.environments.resolver import Resolution, Resolver, Unresolved
from ongpu.model.stack import Gpu, numbers

PATIENCE_S = 240
SETTLES_IN = datetime.timedelta(days=14)  # after a framework's release, for torchvision and others
OF_A_FRAMEWORK = re.compile(r"(torch(vision|audio|text|data)?|tensorflow.*|jax(lib)?|xformers)$")
_MISFITS = ("gpu-architecture-unsupported", "driver-too-old", "cpu-only-build")
_ABSENT = re.compile(
    r"Because (\S+) was not found in the p|there is no version of ([\w.-]+)\S*==(\S+)"
    r"|Wheels are available for `([\w.-]+)`.*platforms: (?:`(?:win|macosx)\w*`(?:, )?)+$"
    r"|Distribution not found at: (\S+)",
    re.M,
)


@dataclass(frozen=True)
class Found:
    day: str | None
    python: str
    fitting: Fitting
    resolution: Resolution
    passed_over: tuple[str, str] | None = None  # the first Python that was tried, and why


@dataclass
class Search:
    """`usual_python` returns the Python to try first within a range."""

    needs: Needs
    wish: Wish
    gpus: Sequence[Gpu]
    resolver: Resolver
    usual_python: Callable[[str], str | None]
    can_have: Callable[[str], bool]
    code_day: str | None
    fixed_python: str | None = None
    added: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)  # left out if they cannot be had
    pins: list[str] = field(default_factory=list)  # wishes for versions
    dropped: set[str] = field(default_factory=set)  # lines of any kind that are given up
    problem: str = ""  # what uv has said of the last failure
    commits: dict[str, dict[str, str]] = field(default_factory=dict)  # by day, then by repository
    chosen_for_conda: bool = False  # the fixed Python is ongpu's choice
    cuda_of_conda: str | None = None

    def __post_init__(self) -> None:
        self.clues = self.needs.clues or Clues()
        self.deadline = time.monotonic() + PATIENCE_S
        self._errors: list[str] = []  # of the last attempt, one for each Python
        self._has_a_wheel: dict[str, bool] = {}  # for some Python

    def run(self) -> Found | None:
        """Take the project's own day if all holds on it, and else today."""
        try:
            if found := self._of_its_day():
                return found
            before = set(self.dropped)
            today = self._of_today()
            return (self._of_its_day() if today and self.dropped != before else None) or today
        except Unresolved as problem:
            self.problem = str(problem)
            return None

    def kept(self, lines: Sequence[str]) -> list[str]:
        return [line for line in lines if line not in self.dropped]

    def _drops_the_frameworks_pins(self) -> bool:
        pins = [line for line in self.kept(self.pins) if OF_A_FRAMEWORK.match(name_of(line))]
        self.dropped.update(pins)
        return bool(pins)

    def _of_its_day(self) -> Found | None:
        if not self.code_day:
            return None
        day = self.day_for_the_card()
        found = self._attempt(day) if day else None
        while day and not found and (later := self._came_later()):
            self.resolver.undated |= later
            found = self._attempt(day)
        if found and self._fits(found):
            return found
        is_a_misfit = bool(found) or not day
        return self._of_its_day() if is_a_misfit and self._drops_the_frameworks_pins() else None

    def _came_later(self) -> set[str]:
        """Return what may be newer than the day: that of --with, and what has no release of it."""
        absent = re.findall(r"there are no versions of ([\w.-]+) ", " ".join(self._errors))
        is_in_time = time.monotonic() < self.deadline
        return {*self.clues.given, *absent} - self.resolver.undated if is_in_time else set()

    def _of_today(self) -> Found | None:
        found = self._attempt(self.wish.as_of)
        while not found and time.monotonic() < self.deadline and self._gives_something_up():
            found = self._attempt(self.wish.as_of)
        if found and not self._fits(found) and self._drops_the_frameworks_pins():
            return self._of_today()
        return found

    def day_for_the_card(self) -> str | None:
        """Return the code's day, or the first after it that had frameworks for the card."""
        assert self.code_day
        modules = {one.module for one in self.clues.wanted}
        specs = " ".join(self.needs.conda or ())
        used = [x for x in frameworks.NAMES if x in modules or re.search(rf"\b(py)?{x}\b", specs)]
        named = frameworks.stated(self._wish(None, None).lines)
        unnamed = [name for name in used if name not in named]
        known = tables.tables()
        releases = [row.released for x in (*named, *used) for row in known.releases.get(x, ())]
        days = sorted((day + SETTLES_IN).isoformat() for day in (*releases, known.jax.released))
        for day in (self.code_day, *(day for day in days if day > self.code_day)):
            wish = self._wish(day, self.needs.python)
            fitted = Fitting(replace(wish, lines=[*wish.lines, *unnamed]), self.gpus)
            if not (fitted.has_no_release or _is_a_misfit(fitted)):
                return day if day < datetime.date.today().isoformat() else None
        return None

    def _wish(self, day: str | None, python: str | None) -> Wish:
        lines = [*self.wish.lines, *self.added, *self.kept(self.optional)]
        pins = self.kept(self.pins)
        named = frameworks.stated(lines)
        lines += (pin for pin in pins if frameworks.stated([pin]).keys() & named.keys())
        limits = [*self.wish.limits, *pins]
        return replace(self.wish, lines=self.kept(lines), limits=limits, as_of=day, python=python)

    def fitting(self, day: str | None, python: str | None = None) -> Fitting:
        return Fitting(self._wish(day, python or self.needs.python), self.gpus)

    def _fits(self, found: Found) -> bool:
        """Return whether the frameworks that are used, even if others bring them, fit the card."""
        modules = {one.module for one in self.clues.wanted}
        versions = found.resolution.versions
        exact = [f"{x}=={versions[x]}" for x in ("torch",) if x in modules and versions.get(x)]
        options = [line for line in self.wish.lines if line.startswith("--")]
        installed_one = Fitting(replace(self.wish, lines=[*options, *exact], conda=()), self.gpus)
        return not (_is_a_misfit(found.fitting) or _is_a_misfit(installed_one))

    def _attempt(self, day: str | None) -> Found | None:
        """Return the first Python on which all has wheels, or else that on which most has."""
        self._errors = []
        best: tuple[int, Found] | None = None
        first: tuple[str, str] | None = None
        pythons = list(self._pythons(day))
        for python, fitted in pythons:
            if time.monotonic() > self.deadline:
                break
            try:
                resolution = self.resolve(fitted, python, day)
            except Unresolved as problem:
                self.problem = str(problem)
                self._errors.append(self.problem)
                if (absent := _ABSENT.search(self.problem)) and not absent[2]:
                    break
                if problem.is_final:
                    raise
                first = first or (python, "the list does not resolve")
                continue
            compiled = self._lack_a_wheel(resolution, python, [x for x, _ in pythons])
            if (not best or len(compiled) < best[0]) and self.can_have(python):
                best = len(compiled), Found(day, python, fitted, resolution, first)
                if not compiled:
                    break
            first = first or (python, f"{compiled[0]} has no wheel" if compiled else "")
        return best[1] if best else None

    def resolve(
        self, fitted: Fitting, python: str, day: str | None, wishes: Sequence[str] = ()
    ) -> Resolution:
        """Resolve as the build would: ongpu's own limits give way to what the list needs."""
        lines = self._lines(fitted, day)
        stated = self.kept([*self.needs.preferred, *self.pins])
        own = [*wishes, *fitted.fit.constraints, *fitted.fit.companions]
        while True:
            try:
                return self.resolver.resolve(lines, [*own, *stated], python, day)
            except Unresolved as problem:
                if problem.is_final or not (blamed := _blamed(own, str(problem))):
                    raise
                own = [line for line in own if line not in blamed]

    def _lines(self, fitted: Fitting, day: str | None) -> list[str]:
        fit = fitted.fit
        lines = [*self.needs.requirements, *self.clues.declared, *self.added, *self.optional]
        lines = self.kept([*lines, *fit.requirements])
        if day and self.code_day:
            commits = self.commits.setdefault(day, {})
            for line in (line for line in lines if identity(line) not in commits):
                if branch := main_branch_in(line):
                    commits[identity(line)] = self.resolver.commit_of_the_day(*branch, day) or ""
            lines = [at_a_commit(line, commits.get(identity(line))) for line in lines]
        return lines

    def _lack_a_wheel(self, resolution: Resolution, python: str, pythons: list[str]) -> list[str]:
        """Return the packages that must be built on this Python, and need not be on another."""
        others = [other for other in pythons if other != python]
        exact = {x: f"{x}=={resolution.versions[x]}" for x in resolution.sdists}
        known = self._has_a_wheel
        new = [line for line in exact.values() if line not in known]
        known |= dict.fromkeys(new, False) | dict.fromkeys(
            self.resolver.with_a_wheel(new, others), True
        )
        # What imports a part of the standard library that is gone builds on an older Python.
        gone = re.compile(r"No module named '(imp|distutils|cgi|pipes)'|SafeConfigParser").search
        failing = {x for x, said in self.resolver.unbuilt.items() if gone(said)}
        is_new = numbers(python) >= (3, 12)
        return [line for x, line in exact.items() if known[line] or (is_new and x in failing)]

    def _pythons(self, day: str | None) -> Iterator[tuple[str, Fitting]]:
        """Yield the Pythons to try, each with the frameworks' builds for it."""
        stated = self.needs.python or ""
        if fixed := self.fixed_python or (stated if stated[:1].isdigit() and "." in stated else ""):
            yield fixed, self.fitting(day, fixed)
            return
        general = self.fitting(day)
        ranges = ("" if stated == "3" else stated, *self.clues.own_pythons)
        allowed = [x.version for x in tables.tables().pythons[::-1] if _admit(ranges, x.version)]
        of_the_code = [x for x, _ in self.clues.pythons]
        allowed = [x for x in allowed if _admit(of_the_code, x)] or allowed
        if day:
            usual: str | None = tables.python_as_of(day)
        else:
            usual = self.usual_python(",".join(filter(None, (*ranges, general.fit.python))))
            allowed += (
                [usual] if usual and _admit(of_the_code, usual) and usual not in allowed else []
            )
        # A day's own Python is its newest that had wheels. Later ones come last, the nearest first.
        newest = numbers(tables.python_as_of(day or datetime.date.today().isoformat()))
        allowed.sort(key=lambda x: (numbers(x) > newest, abs(numbers(x)[1] - newest[1])))
        hint = self.clues.python[0] if self.clues.python else None
        for python in dict.fromkeys(x for x in (hint, usual, *allowed) if x in allowed and x):
            fitted = self.fitting(day, python)
            is_worse = _is_a_misfit(fitted) and not _is_a_misfit(general)
            is_worse |= fitted.has_no_release and not general.has_no_release
            if _admit([fitted.fit.python or ""], python) and not is_worse:
                yield python, fitted

    def _gives_something_up(self) -> bool:
        """Give up what the last errors blame, if the project can do without it."""
        said = " ".join(self._errors)
        fit = self.fitting(self.wish.as_of).fit
        if self._errors and (absent := _ABSENT.search(self._errors[-1])) and self._spares(absent):
            return True
        for lines in (self.pins, self.needs.preferred, self.optional, fit.requirements):
            if blamed := _blamed(self.kept(lines), said):
                self.dropped.update(blamed)
                return True
        return False

    def _spares(self, absent: re.Match[str]) -> bool:
        """Give up a line of a freeze that no index has, if nothing imports its package."""
        name = name_of(absent[1] or absent[2] or absent[4] or "")
        lines = self.kept([*self.needs.requirements, *self.optional])
        line = next((x for x in lines if (absent[5] or "\0") in x or name_of(x) == name), None)
        if not line or name_of(line) in self.clues.given:
            return False
        if line not in self.optional:
            if not self.clues.is_a_freeze:
                return False
            if "+" in (absent[3] or ""):  # a build that is only on its maker's index
                self.added.append(f"{name}=={absent[3].partition('+')[0]}")
            elif self._is_imported(name_of(line)):
                return False
        self.dropped.add(line)
        return True

    def _is_imported(self, name: str) -> bool:
        modules = {*self.clues.mentioned, *(one.module for one in self.clues.wanted)}
        return not modules or any(name in providers(module) for module in modules)


def _blamed(lines: list[str], said: str) -> list[str]:
    """Return the first of these lines for each package that uv's error names."""
    rest = installed.unblamed(lines, said)
    named = set(re.findall(r"[\w-]+", said.lower().replace("_", "-")))
    return [line for line in lines if line not in rest and name_of(line) in named]


def _admit(ranges: Sequence[str], python: str) -> bool:
    try:
        specifier = SpecifierSet(",".join(filter(None, ranges)))
    except InvalidSpecifier:
        return True
    return any(f"{python}.{patch}" in specifier for patch in (0, 7, 99))


def _is_a_misfit(fitted: Fitting) -> bool:
    """A CPU-only framework beside one that trains is only a warning, and no misfit."""
    return any(
        x.code in _MISFITS and (x.severity == "error" or x.code == _MISFITS[0])
        for x in fitted.findings
    )
