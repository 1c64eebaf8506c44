"""The names of the dtypes that a model can run in."""

from typing import Literal, get_args

from diffattn.errors import SettingError, suggest

DtypeName = Literal["float32", "float16", "bfloat16"]
_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in get_args(DtypeName):
        raise SettingError(f"There is no dtype {name!r}. {suggest(name, get_args(DtypeName))}")
    return name
