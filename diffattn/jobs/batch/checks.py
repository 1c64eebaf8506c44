"""Finding the jobs that cannot run, without loading any weights."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from diffattn.errors import DiffAttnError, PromptError
from diffattn.jobs import interrupts, preparing
from diffattn.jobs.batch.jobs import Job
from diffattn.loading.pipelines import read_spec


def reason_for(error: Exception) -> str:
    """Return an error's message on one line, after the name of its type unless it is ours."""
    named = str(error) if isinstance(error, DiffAttnError) else f"{type(error).__name__}: {error}"
    return " ".join(named.split())


class Checks:
    """Checks which of a batch's jobs can run, without loading weights, and caches the answers."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def check(self, job: Job) -> preparing.CheckedJob | str:
        """Validate a job. Return what is needed to load its pipeline, or else an error message."""
        recipe = job.setup.recipe
        model = (recipe.model, recipe.base, *recipe.parts.items())
        if isinstance(reason := self._results.get(model), str):
            return reason
        result = self._once((job.setup, bool(job.negative)), lambda: preparing.check(job.recipe))
        if isinstance(result, str):  # a fault of the model holds for all jobs that name it
            self._once(model, lambda: read_spec(recipe.model, recipe.base, recipe.parts))
        return result

    def first_faults(self, jobs: Iterable[Job]) -> dict[str, str]:
        """Check the jobs before a run, and return the error messages by job name.

        To save time, a job is skipped if a similar one has passed. Similar jobs share their
        pipeline, scheduler, guider, cache, attention backend and argument names.
        """
        faults, passed = {}, set()
        for job in jobs:
            recipe = job.setup.recipe
            named = (recipe.scheduler, recipe.guider, recipe.cache, recipe.attention, *recipe.args)
            if (kind := (preparing.pipeline_key(recipe), named)) in passed:
                continue
            if isinstance(reason := self.check(job), str):
                faults[job.name] = reason
            else:
                passed.add(kind)
        return faults

    def _once(self, key: Hashable, check: Callable[[], object]) -> Any:
        if key not in self._results:
            try:
                self._results[key] = check()
            except PromptError as error:  # which says nothing about other rows
                return reason_for(error)
            except Exception as error:  # whatever is wrong with a row, the others go on
                interrupts.check()
                self._results[key] = reason_for(error)
        return self._results[key]
