"""Links into MLflow's UI."""

from dataclasses import dataclass

_WORKFLOW = "workflowType=machine_learning"  # without it, a new browser lands on the GenAI pages


def runs_link(base: str, experiment_id: str) -> str:
    return f"{base}/#/experiments/{experiment_id}/runs?{_WORKFLOW}"


@dataclass(frozen=True)
class Links:
    """Where to look at some runs."""

    experiment_id: str
    view: str
    has_charts: bool
    failed: list[str]  # MLflow's ids of the series that failed

    def lines(self, base: str, first_step: str = "") -> str:
        """A failure comes first, and no link leads to charts where there are none."""
        runs = f"{base}/#/experiments/{self.experiment_id}/runs"
        table = f"{runs}?viewStateShareKey={self.view}&compareRunsMode=TABLE&{_WORKFLOW}"
        links = {}
        if len(self.failed) == 1:
            links["Failure"] = f"{runs}/{self.failed[0]}?{_WORKFLOW}"
        elif self.failed:
            links["Failures"] = table
        if self.has_charts:
            links["Curves"] = f"{runs}?viewStateShareKey={self.view}&compareRunsMode=CHART&{_WORKFLOW}"
        return "\n".join(f"{label}: {first_step}{link}" for label, link in (links or {"Table": table}).items())
