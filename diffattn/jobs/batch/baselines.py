"""Adding a plain run to a batch for each job that has a method."""

import contextlib

from diffattn.errors import PromptError, SettingError
from diffattn.jobs.batch.jobs import Job, Names, Setup
from diffattn.jobs.plain import acting_in, plain_of


def with_baselines(jobs: list[Job]) -> list[Job]:
    """Return the jobs with each one's plain run before it, unless the batch has that already.

    A plain run keeps the job's seed and its other settings, so a sweep of steps gets one for each.
    """
    setups: dict[bytes, Setup] = {}
    baselines = [_baseline(job, setups) for job in jobs]
    if not any(baselines):
        raise SettingError(
            "Every job is a plain run already, so --baseline would add nothing. Add a processor "
            "with --use, or leave it out."
        )
    both = (each for pair in zip(baselines, jobs, strict=True) for each in pair if each)
    own = {job.name: job for job in jobs}
    return [*{each.name: own.get(each.name, each) for each in both}.values()]


def _baseline(job: Job, setups: dict[bytes, Setup]) -> Job | None:
    """Return a job's plain run, or None if it is one. Equal setups are shared through `setups`."""
    if not acting_in(recipe := job.recipe):
        return None
    plain = plain_of(recipe)
    # As a row would state it, so that a plain row or an earlier plain batch is not made again.
    with contextlib.suppress(PromptError):
        if not acting_in(typed := plain.changed(emphasis=recipe.emphasis)):
            plain = typed
    setup = Setup(plain.changed(prompt=None, negative=None, seed=None))
    setup = setups.setdefault(setup.identity.digest(), setup)
    prompt, filename = plain.prompt or "", job.filename and f"plain-{job.filename}"
    name, seed = Names().take(setup, prompt, plain.negative, job.seed, filename)
    return Job(name, prompt, plain.negative, seed, setup, job.metadata, job.place, filename)
