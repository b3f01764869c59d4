"""The `ab` command from start to end: is side B slower than side A?"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from runner.ab.checkout import WORKING_TREE, Checkouts
from runner.ab.comparison import Comparison, Rules, check_comparable, with_short_rounds
from runner.ab.git import Repository
from runner.ab.requirements import without_unmeasured_speedups
from runner.ab.side import Side
from runner.config.hydra_compat import Hooks
from runner.config.job import Job
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.results.folder import VERDICTS_FILE
from runner.results.verdicts import as_json
from runner.results.writer import write_atomically
from runner.runs.finished import Finished, Listener, shown
from runner.runs.hosts import serve_unless_first
from runner.runs.preflight import check_jobs
from runner.runs.session import Session


def ab(
    sweeps: Sequence[Jobs],
    revisions: Sequence[str | None],
    rules: Rules,
    build: str | None,
    is_exact: bool,
    command_line: Sequence[str],
    listener: Listener,
) -> Finished:
    """Compose both sides, check out their revisions, compare them, and publish the verdicts.

    A side without a revision is the working tree. `build` is the shell command that builds each checkout. With
    `is_exact`, the working tree is compared with the very revision that is named, and not with their merge base.
    """
    jobs = [compose_side(sweep) for sweep in sweeps]
    check_comparable(jobs, rules)
    check_jobs(jobs)
    hooks = _shared_hooks(sweeps)
    repository = _repository_of(jobs) if any(revisions) else None
    if build and not repository:
        raise ConfigError("--build is for revisions, and neither side is one. Name one as git:REV")
    if is_exact and not repository:
        raise ConfigError("--exact is for revisions, and neither side is one. Name one as git:REV")
    commits = [repository.commit(revision) if repository and revision else WORKING_TREE for revision in revisions]
    revision_names = [f"git:{revision}" if revision else "working tree" for revision in revisions]
    remark = None
    if repository and revisions[0]:
        base, remark = _base(repository, revisions[0], commits, is_exact)
        if base != commits[0]:
            commits[0], revision_names[0] = base, f"git:{base[:7]}"
    if served := serve_unless_first([job.config for job in jobs], sends_jobs="revisions" if repository else None):
        return served

    with contextlib.ExitStack() as stack:
        session = stack.enter_context(Session.for_jobs(jobs, command_line, listener))
        stack.enter_context(session.run_callbacks(hooks, jobs[0]))
        sides = [Side(job) for job in jobs]
        if repository:
            checkouts = Checkouts(repository, build, listener.notice)
            sides = [
                stack.enter_context(checkouts.side(job, commit)) for job, commit in zip(jobs, commits, strict=True)
            ]
            sides[0] = replace(sides[0], remark=remark)
        comparison = Comparison(session, sides, rules)
        writers = session.create_folder(comparison.jobs_to_store(), is_sweep=True, is_paired=True)
        for writer, name in zip(writers, _side_names(sweeps, jobs, revision_names), strict=True):
            writer.update(side=name)

        with session.measuring(is_resumable=False):
            verdicts = comparison.run(writers)
            write_atomically(session.folder / VERDICTS_FILE, as_json(verdicts))

        return session.publish(verdicts=verdicts)


def compose_side(sweep: Jobs) -> Job:
    """Compose the one job of a side."""
    if sweep.multirun:
        raise ConfigError("a side of a comparison cannot be a sweep. Put the values on an axis")
    return with_short_rounds(without_unmeasured_speedups(sweep.expand()[0]))


def _side_names(sweeps: Sequence[Jobs], jobs: Sequence[Job], revision_names: Sequence[str]) -> list[str | None]:
    """Name each side by the revision, file and overrides that the other lacks. Sides that are alike have no names."""
    files = [sweep.composer.file for sweep in sweeps]
    old, new = (
        [revision, *([shown(file)] if file else []), *job.overrides]
        for revision, file, job in zip(revision_names, files, jobs, strict=True)
    )
    own = [" ".join(word for word in words if word not in other) for words, other in ((old, new), (new, old))]
    return [own[side] or (f"without {own[1 - side]}" if own[1 - side] else None) for side in (0, 1)]


def _base(repository: Repository, revision: str, commits: Sequence[str], is_exact: bool) -> tuple[str, str | None]:
    """Choose side A's commit, and remark on it if the sides' histories have diverged.

    What the target branch has gained since must not count for a change, or against it.
    """
    old, new = commits
    head = repository.commit("HEAD") if new == WORKING_TREE else new
    base = repository.merge_base(old, head)
    if base == old or (base == head and new != WORKING_TREE):
        return old, None
    if is_exact or new != WORKING_TREE:
        return old, f"the sides have diverged, so what only {revision} has counts too"
    if base is None:
        cure = " It is a shallow clone. Mend that with: git fetch --unshallow" if repository.is_shallow() else ""
        raise ConfigError(f"{revision} and HEAD have no merge base. --exact would take {revision} itself.{cure}")
    return base, f"{revision} has moved on, so side A is the merge base {base[:12]}"


def _shared_hooks(sweeps: Sequence[Jobs]) -> Hooks | None:
    """Hydra's callbacks, which either side may name for both."""
    old, new = (sweep.hydra.hydra.callbacks for sweep in sweeps)
    if old and new and old != new:
        raise ConfigError("the sides of `ab` are one run, so they cannot have different hydra.callbacks")
    return sweeps[0].hooks or sweeps[1].hooks


def _repository_of(jobs: Sequence[Job]) -> Repository:
    old, new = (Repository.holding(job.home) for job in jobs)
    if old != new:
        raise ConfigError("the files of the two sides lie in different repositories")
    return old
