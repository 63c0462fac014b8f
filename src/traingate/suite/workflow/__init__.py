"""The GitHub Actions workflow of a suite."""

from traingate.suite.workflow.document import WorkflowOptions, write_workflow
from traingate.suite.workflow.legs import legs_for_event

__all__ = ["WorkflowOptions", "legs_for_event", "write_workflow"]
