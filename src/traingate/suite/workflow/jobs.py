"""The jobs of a workflow: one that plans, one or three for each leg, and one that gives the verdict."""

import re
from dataclasses import dataclass
from typing import Any

from traingate.suite.loading import Suite
from traingate.suite.triggers import declared_inputs, input_variable
from traingate.suite.workflow import steps
from traingate.suite.workflow.legs import EXCLUDE, Leg, secrets_of, slug, variables_of
from traingate.suite.workflow.steps import Step

Job = dict[str, Any]

_SMALL_RUNNER = "ubuntu-latest"
_NOT_FROM_A_FORK = "(!github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository)"
# A runner has these already, and GitHub refuses a repository variable whose name starts with GITHUB_.
_RUNNERS_OWN = re.compile(r"(GITHUB|RUNNER|INPUT|XDG)_.*|CI|HOME|USER|LOGNAME|PATH|PWD|SHELL|TMPDIR|LANG")


def literal(text: str) -> str:
    """Users' text, for a place where GitHub would evaluate an expression."""
    return "${{ '" + text.replace("'", "''") + "' }}" if "${{" in text else text


@dataclass(frozen=True)
class Jobs:
    suite: Suite
    install: str
    allow_forks: bool

    @property
    def _prefix(self) -> str:
        return slug(self.suite.name) or "training"

    def plan(self, legs: list[Leg]) -> Job:
        decide = steps.script("Decide which legs have tests", 'traingate workflow --legs >> "$GITHUB_OUTPUT"')
        return {
            "runs-on": _SMALL_RUNNER,
            "outputs": {name: f"${{{{ steps.legs.outputs.{name} }}}}" for name in ("legs", *(leg.id for leg in legs))},
            "steps": [steps.checkout(with_history=True), *steps.install(self.install), {"id": "legs", **decide}],
        }

    def whole(self, leg: Leg) -> dict[str, Job]:
        # With `exec`, the runner's signals reach traingate, which then has 10 s to cancel its jobs.
        command = f"exec traingate run --event --out {steps.folder_of(leg)}"
        run = steps.script("Run the tests", command, self._secrets(leg) | self._inputs())
        return {leg.id: self._job(leg, leg.name, ["plan"], self._wanted(leg), [run, *self._ending(leg)])}

    def split(self, leg: Leg) -> dict[str, Job]:
        """A job that submits, one that waits, and one that cancels if the workflow ends between the two."""
        submit, folder, secrets = f"{leg.id}_submit", steps.folder_of(leg), self._secrets(leg)
        artifact = self._artifact(leg, "submitted")
        here = f"${{{{ runner.temp }}}}/traingate/runs/{leg.id}/${{{{ github.run_attempt }}}}"
        fetch = steps.download(here, name=f"${{{{ needs.{submit}.outputs.artifact }}}}")
        sending = [
            steps.script(
                "Submit the tests", f"exec traingate run --event --detach --out {folder}", secrets | self._inputs()
            ),
            steps.upload(artifact, here),
            steps.cancel(leg, "cancelled() || failure()"),
        ]
        waiting = [fetch, steps.script("Wait for the tests", f"exec traingate wait {folder}", secrets)]
        abandoned = f"always() && needs.{submit}.result == 'success' && needs.{leg.id}.result != 'success'"
        return {
            submit: self._job(
                leg, f"{leg.name} (submit)", ["plan"], self._wanted(leg), sending, {"artifact": artifact}
            ),
            leg.id: self._job(leg, leg.name, [submit], None, [*waiting, *self._ending(leg)]),
            f"{leg.id}_cancel": self._job(
                leg, f"{leg.name} (cancel)", [submit, leg.id], abandoned, [fetch, steps.cancel(leg, None)]
            ),
        }

    def verdict(self, others: list[str]) -> Job:
        """It runs after a failure or a cancellation too, because a job that is skipped counts as passing."""
        return {
            "needs": others,
            "if": "always() && (needs.plan.result != 'success' || needs.plan.outputs.legs != '')",
            "runs-on": _SMALL_RUNNER,
            "steps": [steps.checkout(with_history=False), *steps.install(self.install), *steps.merge(self._prefix)],
        }

    def _job(
        self, leg: Leg, name: str, needs: list[str], when: str | None, own: list[Step], outputs: Job | None = None
    ) -> Job:
        runs_on = leg.ci.runs_on
        job = {
            "name": literal(name),
            "needs": needs,
            "if": when,
            "runs-on": list(runs_on) if isinstance(runs_on, tuple) else runs_on,
            "permissions": self._permissions(leg),
            "strategy": {"fail-fast": False, "matrix": {"include": [{"target": literal(leg.name), "arch": leg.arch}]}},
            "env": self._variables(leg),
            "outputs": outputs,
            "steps": [
                steps.checkout(with_history=True),
                *leg.ci.steps,
                *steps.install(self.install),
                *steps.connect(leg),
                *own,
            ],
        }
        return {key: value for key, value in job.items() if value}

    def _wanted(self, leg: Leg) -> str:
        called_for = f"needs.plan.outputs.{leg.id} == 'true'"
        is_ours = leg.is_remote or not leg.is_hosted
        return f"{called_for} && {_NOT_FROM_A_FORK}" if is_ours and not self.allow_forks else called_for

    def _ending(self, leg: Leg) -> list[Step]:
        # A run that was killed has not yet masked its output folder. `cancel` does, before the upload.
        secrets = None if leg.is_remote else self._secrets(leg)
        return [steps.cancel(leg, "cancelled() || failure()", secrets), steps.upload_runs(self._artifact(leg, "run"))]

    def _artifact(self, leg: Leg, kind: str) -> str:
        return f"{self._prefix}-{kind}-{leg.id}-${{{{ github.run_attempt }}}}"

    def _secrets(self, leg: Leg) -> dict[str, str]:
        """Only the steps that run traingate get them."""
        return {name: leg.ci.env.get(name, f"${{{{ secrets.{name} }}}}") for name in secrets_of(leg, self.suite)}

    def _inputs(self) -> dict[str, str]:
        """These too are for that step alone, since an action would take INPUT_NAME for an input of its own."""
        return {
            input_variable(name): f"${{{{ inputs.{name} }}}}" for name in declared_inputs(self.suite.contents.triggers)
        }

    def _variables(self, leg: Leg) -> dict[str, str]:
        for_one_step = {
            *self.suite.contents.secrets,
            *(name for step in steps.connect(leg) for name in step.get("env", ())),
        }
        variables = {"TRAINGATE_TARGET": "${{ matrix.target }}", "TRAINGATE_ARCH": "${{ matrix.arch }}"}
        variables |= {
            name: f"${{{{ vars.{name} }}}}"
            for name in variables_of(leg, self.suite)
            if not _RUNNERS_OWN.fullmatch(name) and name not in variables
        }
        variables |= {name: value for name, value in leg.ci.env.items() if name not in for_one_step}
        if leg.exclude:
            variables[EXCLUDE] = ",".join(filter(None, (variables.get(EXCLUDE), literal(",".join(leg.exclude)))))
        return variables

    def _permissions(self, leg: Leg) -> dict[str, str]:
        pulls_with_own_token = (
            "secrets.github_token" in str(self._secrets(leg)).lower() and "registry" in leg.node.entries
        )
        more = ({"packages": "read"} if pulls_with_own_token else {}) | leg.ci.permissions
        return {"contents": "read", **more} if more else {}
