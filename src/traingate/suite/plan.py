"""What a run is to do with a suite."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from traingate.model.errors import UsageError
from traingate.model.job import Job
from traingate.model.target import Target
from traingate.model.units import Arch


def stated_arch(target: Target) -> Arch:
    return target.arch or "cpu"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where tests run: on `target` if it is given, else on their own, else on the one that `use` remembered."""

    target: str | None = None
    remembered: str | None = None
    remembered_settings: Sequence[str] = ()
    arch: Arch | None = None  # of every target, where it is known without `arch_of`
    arch_of: Callable[[Target], Arch] = stated_arch


@dataclass(frozen=True)
class Decision:
    name: str
    selected: bool
    reason: str
    wrong_arch: bool = False  # it was asked for, but it or a test that it needs doesn't support the architecture
    needs_accelerator: bool = False  # it has devices or doesn't support `cpu`, or it is skipped for one that does
    asked: bool = False  # by the selection itself, and not only brought in by `needs`


@dataclass(frozen=True)
class Plan:
    jobs: tuple[Job, ...]  # each after those that it needs
    decisions: tuple[Decision, ...]  # for every test of the suite
    no_tests_called_for: str | None = None
    notes: tuple[str, ...] = ()

    def secrets(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The values of all secrets that the jobs need. An empty one is unset: that is how GitHub withholds one."""
        wanted_by: dict[str, str] = {}
        for job in self.jobs:
            for name in job.secrets:
                wanted_by.setdefault(name, f"the test {job.name!r}")
            if job.image and (registry := getattr(job.target, "registry", None)):
                wanted_by.setdefault(registry.password_secret, f"the target {job.target_name!r}")
        if unset := [f"{name} (for {user})" for name, user in wanted_by.items() if not environ.get(name)]:
            subject = "The secret {} is" if len(unset) == 1 else "The secrets {} are"
            raise UsageError(
                f"{subject.format(', '.join(unset))} not set. Export each as a variable, or select other tests."
            )
        return {name: environ[name] for name in wanted_by}
