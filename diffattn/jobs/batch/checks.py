"""Finding the jobs that cannot run, without loading any weights."""

from collections.abc import Callable, Hashable, Iterable

from diffattn.errors import DiffAttnError, PromptError
from diffattn.jobs import interrupts, preparing
from diffattn.jobs.batch.jobs import Job
from diffattn.loading.spec import Blueprint


def reason_for(error: Exception) -> str:
    named = str(error) if isinstance(error, DiffAttnError) else f"{type(error).__name__}: {error}"
    return " ".join(named.split())


class Checks:
    """A model that many rows share is looked at once, and so is a mistake."""

    def __init__(self) -> None:
        self._reasons: dict[Hashable, str | None] = {}

    def fault(self, job: Job) -> str | None:
        recipe = job.setup.recipe
        model = (recipe.model, recipe.base, *recipe.parts.items())
        if reason := self._reasons.get(model):
            return reason
        reason = self._tried((job.setup, bool(job.negative)), lambda: preparing.check(job.recipe))
        if reason:
            self._tried(model, lambda: Blueprint.of(recipe.model, recipe.base, recipe.parts))
        return reason

    def first_faults(self, jobs: Iterable[Job]) -> dict[str, str]:
        """By name, up to the first sound job of each kind, so that none waits for its turn."""
        faults, sound = {}, set()
        for job in jobs:
            recipe = job.setup.recipe
            named = (recipe.scheduler, recipe.guider, recipe.cache, recipe.attention, *recipe.args)
            if (kind := (preparing.pipeline_key(recipe), named)) in sound:
                continue
            if reason := self.fault(job):
                faults[job.name] = reason
            else:
                sound.add(kind)
        return faults

    def _tried(self, key: Hashable, check: Callable[[], object]) -> str | None:
        if key not in self._reasons:
            try:
                check()
                self._reasons[key] = None
            except PromptError as error:  # which says nothing about other rows
                return reason_for(error)
            except Exception as error:  # whatever is wrong with a row, the others go on
                interrupts.check()
                self._reasons[key] = reason_for(error)
        return self._reasons[key]
