"""What running costs: trivial tests beside ReFrame, start-up, and watching a quiet job."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measure import TRAINGATE, Cost, least_of, measure, reframe_run, report

QUIET_S = 20

REFRAME_TESTS = """
import reframe as rfm
import reframe.utility.sanity as sn

@rfm.simple_test
class Trivial(rfm.RunOnlyRegressionTest):
    n = parameter(range(200))
    valid_systems = ["*"]
    valid_prog_environs = ["*"]
    executable = "echo step 1 loss 0.5"

    @sanity_function
    def has_a_loss(self):
        return sn.assert_found(r"loss \\S+", self.stdout)
"""


def trivial_tests(folder: Path, count: int) -> Cost:
    project = Path(tempfile.mkdtemp(dir=folder))
    tests = "".join(f"  t{n}: {{run: echo step 1 loss 0.5}}\n" for n in range(count))
    (project / "traingate.yaml").write_text(f"tests:\n{tests}")
    return measure([TRAINGATE, "run"], project)


def quiet_cpu_s(folder: Path) -> float:
    """The CPU time of traingate and all below it, while a job that has printed one loss says nothing."""
    script = f"echo step 1 loss 0.5; touch started; sleep {QUIET_S + 5}"
    with subprocess.Popen(
        [TRAINGATE, "run", "--", "bash", "-c", script], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while not (folder / "started").exists() and process.poll() is None:
            time.sleep(0.1)
        time.sleep(2)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        before = sum(sum(member.cpu_times()[:2]) for member in family)
        time.sleep(QUIET_S)
        return float(sum(sum(member.cpu_times()[:2]) for member in family) - before)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "checks.py").write_text(REFRAME_TESTS)
        reframe = reframe_run(folder / "checks.py")
        few, theirs = least_of(3, lambda: trivial_tests(folder, 200), lambda: measure(reframe, folder))
        many = trivial_tests(folder, 2000)
        ours, version = least_of(
            7, lambda: measure([TRAINGATE, "--help"], folder), lambda: measure([reframe[0], "--version"], folder)
        )
        met = [
            report("200 trivial tests / ReFrame, CPU", few.cpu_s, theirs.cpu_s, 0.5),
            report("2,000 trivial tests / 200, CPU", many.cpu_s, few.cpu_s, 12),
            report("traingate --help / reframe --version, CPU", ours.cpu_s, version.cpu_s, 0.5),
            report("watching a quiet job, CPU / elapsed", quiet_cpu_s(folder), QUIET_S, 0.01),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
