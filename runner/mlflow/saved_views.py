"""Saving a view in the store, and labelling the series that it shows. It runs in the child process.

All views share a run's name and colour, so none may take away what another needs. A name only gains words. A colour
changes only when two lines of a view have the same, and then to one that no line ever shown beside it has.
"""

from functools import cache
from typing import TYPE_CHECKING

from runner.mlflow import ownership
from runner.mlflow.colours import free_colour, has_users_colour
from runner.mlflow.mlflow_internals import COLOUR_TAG, VIEW_TAG_PREFIX, workspace_of
from runner.mlflow.ownership import LoggedRun
from runner.mlflow.schema import (
    COLOUR_GIVEN_TAG,
    NAME_GIVEN_TAG,
    OVERLAY_RUNS_TAG,
    OVERLAY_WORDS_TAG,
    PLACE_TAG,
    REPLACING_TAG,
    RUN_NAME_TAG,
    RUN_TAG,
    SHOWN_TAG,
    SWEEP_TAG,
    VIEW_KEY_PREFIX,
    VIEWS_TAG,
    Label,
    led_by,
    short_hash,
)

if TYPE_CHECKING:
    from runner.mlflow.client import Experiment

_KEPT_VIEWS = 100  # they are tags of the experiment, which the UI loads whole
_KEPT_FOLDERS = 190  # as many ids as fit a tag
_KEPT_WORDS = 20


def _view_suffix(state: str) -> str:
    return f"-{short_hash([state])[:6]}"


def _choose_colours(
    experiment: "Experiment", shown: list[tuple[LoggedRun, Label]], is_whole_folder: bool
) -> dict[str, str]:
    """A distinct colour for each run that the user has given none, by its id."""

    @cache
    def colours_in(folder: str) -> set[str | None]:
        runs = [run for tag in (RUN_TAG, SWEEP_TAG) for run in experiment.runs_tagged(tag, folder)]
        return {run.tags.get(COLOUR_TAG) for run in runs if run.is_active}

    def overlaid_with(run: LoggedRun) -> list[str]:
        return run.tags.get(OVERLAY_RUNS_TAG, "").split()

    taken = {run.tags.get(COLOUR_TAG) for run, _ in shown if has_users_colour(run.tags)}
    ours = [(run, label) for run, label in shown if not has_users_colour(run.tags)]
    chosen = {}
    for run, _ in sorted(ours, key=lambda pair: -len(overlaid_with(pair[0]))):  # so that the fewest overlays change
        if (colour := run.tags.get(COLOUR_TAG)) and colour not in taken:
            taken.add(colour)
            chosen[run.id] = colour
    for run, label in ours:
        if run.id not in chosen:
            folders = overlaid_with(run) + ([] if is_whole_folder else [label["folder"]])
            chosen[run.id] = free_colour(taken.union(*map(colours_in, folders)))
            taken.add(chosen[run.id])
    return chosen


def _extended(run: LoggedRun, tag: str, items: list[str], separator: str = " ") -> list[str]:
    """The items of a run's tag, and then those of `items` that it lacks."""
    return list(dict.fromkeys(filter(None, [*run.tags.get(tag, "").split(separator), *items])))


def _apply_label(
    experiment: "Experiment", run: LoggedRun, label: Label, colour: str | None, view_key: str | None, folders: set[str]
) -> None:
    tags = {name: value for name, value in label["tags"].items() if name == PLACE_TAG}
    metrics = []
    if run.is_current(label["identity"]) and run.tags.get(SHOWN_TAG) != label["tags"][SHOWN_TAG]:
        tags = dict(label["tags"])
        metrics = label["metrics"]
    if colour:
        tags |= {COLOUR_TAG: colour, COLOUR_GIVEN_TAG: colour}
    words = _extended(run, OVERLAY_WORDS_TAG, label["words"], "\n")[:_KEPT_WORDS]
    if not ownership.has_users_name(run.tags):
        tags |= dict.fromkeys((RUN_NAME_TAG, NAME_GIVEN_TAG), led_by(words, run.tags[NAME_GIVEN_TAG]))
    if view_key:
        others = sorted(folders - {label["folder"]})
        tags[VIEWS_TAG] = " ".join(_extended(run, VIEWS_TAG, [view_key])[-_KEPT_VIEWS:])
        tags[OVERLAY_RUNS_TAG] = " ".join(_extended(run, OVERLAY_RUNS_TAG, others)[-_KEPT_FOLDERS:])
        tags[OVERLAY_WORDS_TAG] = "\n".join(words)
    if changed := {name: value for name, value in tags.items() if run.tags.get(name, "") != value}:
        experiment.amend(run, changed, metrics)


def apply_labels(
    experiment: "Experiment", by_label: list[list[LoggedRun]], labels: list[Label], view_key: str | None
) -> dict[str, str]:
    shown = []
    for runs, label in zip(by_label, labels, strict=True):
        if runs and runs[0].is_active and REPLACING_TAG not in runs[0].tags:
            shown.append((runs[0], label))
    colours = _choose_colours(experiment, shown, is_whole_folder=view_key is None)
    folders = {label["folder"] for label in labels}
    for run, label in shown:
        _apply_label(experiment, run, label, colours.get(run.id), view_key, folders)
    return {label["identity"]["series"]: run.id for run, label in shown}


def save_view(experiment: "Experiment", stem: str, state: str) -> tuple[str, str | None]:
    """Save a view, drop kernrig's oldest ones, and return what its link needs: its key, and any workspace.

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
    return key, workspace_of(experiment.id)
