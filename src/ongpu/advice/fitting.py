"""Before anything is built: choose builds that fit the GPUs, or say why none does."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ongpu.advice import companions, frameworks, jax_builds, pairing, stack, tables, torch_wheels
from ongpu.advice.tables import Release
from ongpu.model.findings import Finding, error, info, warning
from ongpu.model.stack import ARM, Build, Compat, Fit, Gpu, numbers

MOST_DAYS_BACK = 4 * 365  # further than this, an older version is the user's to choose
LAST_TENSORFLOW_GPU = "2.11"  # later ones are stubs that fail to build
LAST_1_WITH_CUDA = "1.15.0"  # under the name `tensorflow`
# The user is told of bounds on these companions, and on those that the user lists.
TOLD_OF = ("numpy", "protobuf", "h5py", "scipy", "jaxlib")
# Until a site's driver has been seen, choose as if it were the least for CUDA 12.
ASSUMED_DRIVER = tables.cuda("12.0").driver


@dataclass(frozen=True)
class Wish:
    """What the user asked for, and what else affects the build that they would get."""

    lines: Sequence[str]
    python: str | None = None
    as_of: str | None = None
    site_wheels: Sequence[str] = ()  # file names in the site's own folders of wheels
    conda: Sequence[str] = ()
    limits: Sequence[str] = ()  # constraints, and the pins of a lock that is passed over
    tensorflow_1: str | None = None  # what shows that the code is written for TensorFlow 1
    other_gpus: Sequence[Gpu] = ()  # the site's GPUs that this request cannot land on
    compiles_horovod: bool = False
    architecture: str = "x86_64"
    compat: Compat | None = None


@dataclass
class Fitting:
    """Chooses the frameworks' builds when it is made. The results are `fit` and `findings`."""

    wish: Wish
    gpus: Sequence[Gpu]  # none for a run on the CPU
    fit: Fit = field(default_factory=Fit)
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        wish = self.wish
        self.stated = frameworks.stated(wish.lines, wish.architecture)
        self.named_jax = jax_builds.as_named(self.stated.get("jax"), wish.lines)
        self.offer = torch_wheels.Offer.of(wish.lines, wish.site_wheels, wish.architecture)
        self.setting = stack.Setting(compat=wish.compat)
        self.cautious = [
            g if g.driver or g.cuda else msgspec.structs.replace(g, driver=ASSUMED_DRIVER)
            for g in self.gpus
        ]
        self.has_no_release = False  # of a framework that is named, by that day
        self.torch: Build | None = None  # the other frameworks must share its libraries
        self.bound_to = self._cuda_of_the_others()
        self._choose_release("torch")
        self._choose_release("tensorflow")
        self._old_jax()
        if self.gpus:
            self._jax()
        newest = tables.tables().cudnn
        is_old = any(gpu.capability and gpu.capability < newest.least for gpu in self.gpus)
        if is_old and (self.wish.conda or self.stated.keys() - {"torch"}):  # torch pins its own
            self._add(cudnn_below=newest.version)
        self.findings = stack.soften(self.findings, len(self.stated))
        if self.gpus and self.wish.conda:
            usable = (Build("", "", v) for v in ("13.2", "12.9", "11.8", "10.2"))
            self._add(
                conda_cuda=next((b.cuda for b in usable if stack.fits(b, self.cautious)), None)
            )

    def _add(self, **changes: object) -> None:
        self.fit = msgspec.structs.replace(self.fit, **changes)

    def _cuda_of_the_others(self) -> tuple[str, int] | None:
        """Return the framework whose CUDA wheels torch must share, and that CUDA's family."""
        if not self.gpus:
            return None
        if self.named_jax and self.named_jax.cuda:
            return "jax", stack.family(self.named_jax)
        wanted = self.stated.get("tensorflow")
        if wanted and not self.wish.tensorflow_1 and (rows := self._admitted("tensorflow", wanted)):
            build = self._build("tensorflow", wanted, rows[0])
            if build and stack.family(build) >= 12:
                return "tensorflow", stack.family(build)
        wanted = self.stated.get("jax")
        if wanted and not wanted.extras and not self._jax_may_have_13(wanted):
            return "jax", 12
        return None

    def _suits(self, build: Build, gpus: Sequence[Gpu]) -> bool:
        """Return whether the build fits the GPUs, and also the CUDA that torch must share."""
        is_recent_torch = build.framework == "torch" and stack.family(build) >= 12
        if self.bound_to and is_recent_torch and stack.family(build) != self.bound_to[1]:
            return False
        return stack.fits(build, gpus)

    def _choose_release(self, framework: str) -> None:
        wanted = self.stated.get(framework)
        rows = self._candidates(framework, wanted)
        if not rows:
            self.has_no_release |= bool(wanted and not wanted.url)
            return
        name = canonicalize_name(wanted.name) if wanted else framework
        newest = self._build(framework, wanted, rows[0])
        row, build = rows[0], newest
        if newest and newest.cuda and not self._suits(newest, self.cautious):
            row, build = self._newest_that_fits(framework, wanted, rows) or (row, build)
        is_older = row is not rows[0]
        if is_older or (name == "tensorflow-gpu" and row.version == LAST_TENSORFLOW_GPU):
            self._limit_to(name, row.version)
        if not wanted:  # another package may bring the framework, and then the constraint applies
            return
        if is_older:
            assert build and newest
            self.findings.append(self._why_chosen(build, newest))
        self._suit_the_release(framework, wanted, row)
        if framework == "torch":
            self.torch = build
        if build and self.gpus:
            self._check_against_gpus(build)

    def _candidates(self, framework: str, wanted: Requirement | None) -> list[Release]:
        """Return the releases to choose from, newest first. A URL leaves no choice."""
        rows = self._admitted(framework, wanted)
        if not rows or not wanted:
            return rows
        if wanted.url:
            return []
        if framework == "tensorflow" and self.wish.tensorflow_1:
            rows = self._of_tensorflow_1(wanted, rows)
        if self.wish.compiles_horovod:
            rows = self._for_horovod(framework, wanted, rows)
        return rows

    def _newest_that_fits(
        self, framework: str, wanted: Requirement | None, rows: list[Release]
    ) -> tuple[Release, Build] | None:
        """Return the newest recent release that fits, by the strictest test that any passes."""
        recent = [row for row in rows if (rows[0].released - row.released).days < MOST_DAYS_BACK]
        builds = [(row, build) for row in recent if (build := self._build(framework, wanted, row))]
        for fits in (self._suits, stack.fits):
            for gpus in (self.cautious, self.gpus):
                for pair in builds:
                    if fits(pair[1], gpus):
                        return pair
        return None

    def _limit_to(self, name: str, release: str) -> None:
        """Allow no later release of a package than this one, such as 2.7."""
        major, minor = numbers(release)
        self._constrain(f"{name}<{major}.{minor + 1}")

    def _constrain(self, line: str) -> None:
        self._add(constraints=(*self.fit.constraints, line))

    def _suit_the_release(self, framework: str, wanted: Requirement, row: Release) -> None:
        """Add the Python and the constraints that the chosen release needs."""
        if row is not tables.tables().releases[framework][-1]:
            self._add(python=f">=3.{max(6, row.pythons[0])},<3.{row.pythons[1] + 1}")
        if row.build(framework).is_old:
            self._with_companions(framework, row.version, row.released)
        name = canonicalize_name(wanted.name)
        if (
            name == "tensorflow"
            and row.version == "1.15"
            and self.gpus
            and not frameworks.pinned(wanted)
        ):
            self._constrain(f"tensorflow<={LAST_1_WITH_CUDA}")

    def _check_against_gpus(self, build: Build) -> None:
        findings = stack.judge(build, self.gpus, self.setting)
        self.findings += findings or self._unseen_driver_on_arm(build)
        if build.cudnn and any(stack.fits(build, [gpu]) for gpu in self.gpus):
            self._supply_cuda(build)

    def _unseen_driver_on_arm(self, build: Build) -> list[Finding]:
        """Warn that a driver which has not been seen may be too old for the build.

        On x86-64 an older release would be taken instead, but on ARM those have no CUDA.
        """
        if self.wish.architecture != ARM or stack.fits(build, self.cautious):
            return []
        assert build.cuda
        needs = f"{build.in_full()} needs driver {tables.cuda(build.cuda).driver} or newer"
        message = f"{needs}, and the driver here has not been seen yet"
        return [warning("driver-too-old", message, "ongpu doctor sees it in a short job")]

    def _of_tensorflow_1(self, wanted: Requirement, rows: list[Release]) -> list[Release]:
        """Keep only TensorFlow 1's releases, unless the user's pin or `as_of` has decided."""
        if not frameworks.admits(wanted.specifier, "1.15") or numbers(rows[0].version) < (2,):
            return rows
        sign = self.wish.tensorflow_1
        name = canonicalize_name(wanted.name)
        early = [row for row in rows if numbers(row.version) < (2,)]
        if not early:
            message = f"{sign}, and TensorFlow 1 does not run on Python {self.wish.python}"
            fix = f"ask for Python 3.7; or for {name}>=2, if the code runs on that too"
            self.findings.append(error("package-version-conflict", message, fix))
            return rows
        self._constrain(f"{name}<2")
        message = f"taking TensorFlow {early[0].version}, since {sign}; {name}>=2 overrides that"
        self.findings.append(info("build-chosen", message))
        build = early[0].build("tensorflow")
        if self.gpus and not any(stack.has_kernels(build, gpu) for gpu in self.gpus):
            able = [x.name for x in self.wish.other_gpus if stack.has_kernels(build, x)]
            fix = (
                f"--gpus {able[0]}:1, in a partition that has one" if able else "--on another site"
            )
            message = f"{sign}, and TensorFlow 1 is older than the {self.gpus[0].name}"
            self.findings.append(
                error("gpu-architecture-unsupported", message, f"{fix}; or --gpus 0")
            )
        return early

    def _for_horovod(
        self, framework: str, wanted: Requirement, rows: list[Release]
    ) -> list[Release]:
        last = pairing.LAST_FOR_HOROVOD[framework]
        name = canonicalize_name(wanted.name)
        able = [row for row in rows if numbers(row.version) <= numbers(last)]
        why = f"Horovod compiles against {framework} {last} at the latest"
        if not able:
            fix = f"ask for {name}=={last}.*"
            self.findings.append(error("package-version-conflict", f"{why}, not {wanted}", fix))
        elif able[0] is not rows[0]:
            self._limit_to(name, last)
            self.findings.append(info("build-chosen", f"taking {name} {able[0].version}: {why}"))
        return able or rows

    def _with_companions(
        self, framework: str, version: str, released: datetime.date, own: Sequence[str] = ()
    ) -> None:
        if self.wish.as_of:
            return
        specifiers = companions.specifiers([*self.wish.lines, *self.wish.limits], self.wish.conda)
        limits = [*own, *companions.limits(framework, released, specifiers)]
        self._add(companions=(*self.fit.companions, *limits))
        shown = [
            x for name, x in companions.tightest(limits).items() if name in (*TOLD_OF, *specifiers)
        ]
        if shown:
            message = f"{framework} {version} is old, so it gets {', '.join(shown)}"
            self.findings.append(info("build-chosen", f"{message}, unless you pin others"))

    def _old_jax(self) -> None:
        """Give an old JAX its Python and its companions. It takes no jaxlib newer than itself."""
        if not (version := jax_builds.old_version(self.stated.get("jax"))):
            return
        self._add(python=self.fit.python or tables.tables().jax.old_pythons)
        self._with_companions("jax", version, tables.tables().jax.last_old, [f"jaxlib<={version}"])

    def _admitted(self, framework: str, wanted: Requirement | None) -> list[Release]:
        """Return the releases that the user's pin, Python and `as_of` allow, newest first."""
        rows = tables.tables().releases[framework]
        if wanted and canonicalize_name(wanted.name) == "tensorflow-gpu":
            rows = [row for row in rows if numbers(row.version) <= numbers(LAST_TENSORFLOW_GPU)]
        if framework == "torch":
            rows = [row for row in rows if self.offer.has(row)]
        if self.wish.as_of:
            rows = [row for row in rows if row.released.isoformat() <= self.wish.as_of]
        if python := numbers(self.wish.python or "", 2)[1:]:
            rows = [row for row in rows if row.pythons[0] <= python[0] <= row.pythons[1]] or rows
        if not wanted:
            return rows[::-1]
        admitted = [
            row for row in reversed(rows) if frameworks.admits(wanted.specifier, row.version)
        ]
        newer = not admitted and rows and rows[-1] is tables.tables().releases[framework][-1]
        if (
            newer
            and (pin := frameworks.pinned(wanted))
            and numbers(pin) > numbers(rows[-1].version)
        ):
            return rows[-1:]  # a release after the tables' last needs no less than that one
        return admitted

    def _build(self, framework: str, wanted: Requirement | None, row: Release) -> Build | None:
        """Return the build that would be installed, or None if only installing will tell."""
        pin = frameworks.pinned(wanted) if wanted else None
        if framework == "torch":
            is_only_choice = len(self._admitted(framework, wanted)) == 1
            return self.offer.build(row, pin, is_only_choice)
        name = canonicalize_name(wanted.name) if wanted else None
        version = pin or row.version
        has_cuda = row.version == "1.15" and numbers(pin or "") <= numbers(LAST_1_WITH_CUDA)
        early = numbers(row.version) < (2, 1) and not has_cuda
        if name == "tensorflow-cpu" or (name == "tensorflow" and early):
            return Build(framework, version, None)
        return stack.default_build(framework, row, version, self.wish.architecture)

    def _why_chosen(self, build: Build, newest: Build) -> Finding:
        why = "the driver here has not been seen yet, and may be too old for CUDA 13"
        if self.bound_to and stack.family(newest) != self.bound_to[1]:
            why = "{} needs CUDA {}, and one environment can hold only one".format(*self.bound_to)
        faults = (stack.obstacle(newest, gpu) for gpu in self.gpus)
        why = next((fault[1] for fault in faults if fault), why)
        return info("build-chosen", f"taking {build.in_full()}: {why}")

    def _supply_cuda(self, build: Build) -> None:
        assert build.cuda and build.cudnn
        if numbers(build.cuda) < (12,):
            self._add(supply=(build.cuda, build.cudnn))
            needs = f"{build} needs CUDA {build.cuda} and cuDNN {build.cudnn}"
            self.findings.append(
                info("build-chosen", f"{needs}; taking the site's, or conda-forge's")
            )
        elif later := self._with_another_cuda(build):
            if "and-cuda" in self.stated["tensorflow"].extras:
                self.findings.append(_clash(build, later))
            else:
                self.findings.append(stack.left_without_cuda(build, later))
        elif not (self.torch and stack.family(self.torch) == 12) and (
            "and-cuda" not in self.stated["tensorflow"].extras
        ):
            self._add(requirements=(*self.fit.requirements, "tensorflow[and-cuda]"))
            message = "taking tensorflow[and-cuda], which brings the CUDA libraries that it needs"
            self.findings.append(info("build-chosen", message))

    def _with_another_cuda(self, build: Build) -> Build | None:
        """Return the build of another framework that brings a different CUDA, if there is one."""
        others = (self.torch, self.named_jax)
        recent = (other for other in others if other and stack.family(other) >= 12)
        return next((other for other in recent if stack.family(other) != stack.family(build)), None)

    def _jax_may_have_13(self, wanted: Requirement) -> bool:
        return jax_builds.may_have_cuda_13(wanted, self.wish.python, self.wish.as_of)

    def _jax(self) -> None:
        if not (wanted := self.stated.get("jax")):
            return
        if named := self.named_jax:
            self.findings += stack.judge(named, self.gpus, self.setting)
            if named.cuda and (other := self._with_another_cuda(named)):
                self.findings.append(_clash(named, other))
        elif not any("cuda" in extra for extra in wanted.extras):
            self._plain_jax(wanted)

    def _plain_jax(self, wanted: Requirement) -> None:
        known = tables.tables().jax
        version = frameworks.pinned(wanted) or ""
        is_old = not jax_builds.has_a_cuda_extra(wanted, self.wish.as_of)
        is_bare = is_old or "cpu" in wanted.extras or all(gpu.is_amd for gpu in self.gpus)
        follows_torch = (
            self.torch and stack.family(self.torch) == 13 and self._jax_may_have_13(wanted)
        )
        cuda = "13" if follows_torch else "12"
        build = Build("jax", version, None if is_bare else cuda)
        if build.cuda and (other := self._with_another_cuda(build)):
            self.findings.append(stack.left_without_cuda(build, other))
            return
        findings = stack.judge(build, self.gpus, self.setting)
        self.findings += findings
        if build.cuda and not any(finding.severity == "error" for finding in findings):
            line = f"jax[cuda{build.cuda}]"
            self._add(requirements=(*self.fit.requirements, line))
            if follows_torch:
                self._add(python=",".join(filter(None, (self.fit.python, known.pythons_with_13))))
            self.findings.append(info("build-chosen", f"taking {line}: plain jax has no CUDA"))


def _clash(build: Build, other: Build) -> Finding:
    return stack.clash(f"{build.in_full()} and {other.in_full()} each bring a cuDNN and an NCCL")
