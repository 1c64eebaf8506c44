"""Keeping diffusers from logging what is said otherwise, or what it would say at every run."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def _unlogged(module: str, start: str) -> Iterator[None]:
    def keeps(record: logging.LogRecord) -> bool:
        return not record.getMessage().lstrip().startswith(start)

    (logger := logging.getLogger(f"diffusers.{module}")).addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)


def new_guiders() -> contextlib.AbstractContextManager[None]:
    return _unlogged("guiders.guider_utils", "Guiders are currently an experimental")


def failing_blocks() -> contextlib.AbstractContextManager[None]:
    """Each block that an error passes logs its traceback, even that of a cancelled run."""
    return _unlogged("modular_pipelines.modular_pipeline", "Error in block")
