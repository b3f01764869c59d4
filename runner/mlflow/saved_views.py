"""Saving a view in the store, and labelling the series that it shows. It runs in the child process."""

from typing import TYPE_CHECKING

from runner.mlflow import ownership
from runner.mlflow.colours import distinct_colours, has_users_colour
from runner.mlflow.mlflow_internals import COLOUR_TAG, VIEW_TAG_PREFIX
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.schema import (
    COLOUR_GIVEN_TAG,
    FIT_TAG,
    NAME_GIVEN_TAG,
    ORDER_TAG,
    REPLACING_TAG,
    RUN_NAME_TAG,
    VIEW_KEY_PREFIX,
    VIEWS_TAG,
    Label,
    short_hash,
)

if TYPE_CHECKING:
    from runner.mlflow.client import Experiment

_KEPT_VIEWS = 100  # they are tags of the experiment, which the UI loads whole


def _view_suffix(state: str) -> str:
    return f"-{short_hash([state])[:6]}"


def _choose_colours(runs: list[LoggedRun]) -> dict[str, str]:
    """A distinct colour for each run that the user has given none, by its id."""
    users = []
    present = {}
    for run in runs:
        if has_users_colour(run.tags):
            users.append(run.tags.get(COLOUR_TAG))
        else:
            present[run.id] = run.tags.get(COLOUR_TAG)
    return dict(zip(present, distinct_colours(list(present.values()), users), strict=True))


def _apply_label(
    experiment: "Experiment", run: LoggedRun, label: Label, colour: str | None, view_key: str | None
) -> None:
    tags = {}
    metrics = []
    if any(tag in label["tags"] and tag not in run.tags for tag in (ORDER_TAG, FIT_TAG)):  # from an old release
        tags = dict(label["tags"])
        metrics = label["metrics"]
    if colour:
        tags |= {COLOUR_TAG: colour, COLOUR_GIVEN_TAG: colour}
    if not ownership.has_users_name(run.tags):
        tags |= {RUN_NAME_TAG: label["name"], NAME_GIVEN_TAG: label["name"]}
    view_keys = run.tags.get(VIEWS_TAG, "").split()
    if view_key and view_key not in view_keys:
        tags[VIEWS_TAG] = " ".join([*view_keys, view_key][-_KEPT_VIEWS:])
    if changed := {name: value for name, value in tags.items() if run.tags.get(name) != value}:
        experiment.amend(run, changed, metrics)


def apply_labels(
    experiment: "Experiment", by_label: list[list[LoggedRun]], labels: list[Label], view_key: str | None
) -> dict[str, str]:
    shown = []
    for runs, label in zip(by_label, labels, strict=True):
        if runs and runs[0].is_active and REPLACING_TAG not in runs[0].tags:
            shown.append((runs[0], label))
    colours = _choose_colours([run for run, _ in shown])
    for run, label in shown:
        _apply_label(experiment, run, label, colours.get(run.id), view_key)
    return {label["identity"]["series"]: run.id for run, label in shown}


def save_view(experiment: "Experiment", stem: str, state: str) -> str:
    """Save a view, drop kernrig's oldest ones, and return its key.

    A key ends in a hash of the state, which tells whether the user has changed the view since.
    """
    key = stem + _view_suffix(state)
    tags = experiment.tags()
    if tags.pop(VIEW_TAG_PREFIX + key, None) is None:
        experiment.set_tag(VIEW_TAG_PREFIX + key, state)
    own = [name for name in tags if name.startswith(VIEW_TAG_PREFIX + VIEW_KEY_PREFIX)]
    unchanged = sorted(name for name in own if name.endswith(_view_suffix(tags[name])))
    for name in unchanged[:-_KEPT_VIEWS]:
        experiment.delete_tag(name)
    return key
