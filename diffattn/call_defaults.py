"""Default arguments for one pipeline's call, which its model needs and diffusers does not save."""

import functools
import inspect
import json
from pathlib import Path
from typing import Any

from diffattn.hooks import as_instance_of, override
from diffattn.protocols import Pipeline

CALL_DEFAULTS = "call_defaults.json"


def set_call_defaults(pipe: Pipeline, defaults: dict[str, Any]) -> Pipeline:
    """Change the defaults of this one pipeline's call, also in its copies and saved folders."""
    stock: Any = type(pipe)
    old = inspect.signature(stock.__call__)
    new = old.replace(
        parameters=[
            p.replace(default=defaults.get(p.name, p.default)) for p in old.parameters.values()
        ]
    )

    @functools.wraps(stock.__call__)
    def __call__(*args: Any, **kwargs: Any) -> Any:
        bound = new.bind(*args, **kwargs)
        bound.apply_defaults()
        return stock.__call__(*bound.args, **bound.kwargs)

    @functools.wraps(stock.save_pretrained)
    def save_pretrained(self: Any, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        stock.save_pretrained(self, save_directory, *args, **kwargs)
        Path(save_directory, CALL_DEFAULTS).write_text(json.dumps(defaults, indent=2) + "\n")

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return set_call_defaults, (as_instance_of(stock, self), defaults)

    __call__.__signature__ = new  # type: ignore[attr-defined]
    override(
        pipe,
        __call__=__call__,
        __reduce_ex__=__reduce_ex__,
        save_pretrained=save_pretrained,
        call_defaults=defaults,
    )
    return pipe
