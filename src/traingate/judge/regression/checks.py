"""The entry point of the two checks."""

from traingate.judge.regression.baseline import baseline_check
from traingate.judge.regression.recording import Run
from traingate.judge.regression.same_loss import same_loss_check
from traingate.model.baseline import References
from traingate.model.curves import Band
from traingate.model.evidence import Evidence
from traingate.model.job import Job
from traingate.model.verdict import Finding


def regression_checks(
    job: Job, evidence: Evidence, references: References, warmup: int
) -> tuple[list[Finding], dict[str, Band]]:
    """One finding for each of `baseline` and `same_loss_as` that the job asks for, and the bands by metric."""
    findings = []
    bands: dict[str, Band] = {}
    if job.checks.baseline is not False:
        finding, bands = baseline_check(job, Run(evidence.series, warmup), references)
        findings.append(finding)
    if job.checks.same_loss_as is not None:
        finding, band = same_loss_check(job.checks.same_loss_as, evidence.metric("loss"), references)
        findings.append(finding)
        if band and ("loss" not in bands or finding.metric):
            bands["loss"] = band
    return findings, bands
