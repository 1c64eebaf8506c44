import dataclasses
import importlib.util
import os

import pytest
import torch

from tests import simulated

if simulated.IS_ON:
    importlib.import_module("tests.simulated.device").install()
elif not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True, scope="session")
def faster_interpreter():
    """Much of its time goes on patching itself in each nested call, and on unused checks."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    patch_and_call, patched = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function)
        return patch_and_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call
    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["sd", "sd3", "flux", "wan", "cogvideox"])
def family(request):
    """(case, pipe) for each kind of attention and guidance. Leave the shared pipeline as it was."""
    from tests import tiny

    return tiny.CASES[request.param], tiny.shared_pipe(request.param)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    from diffattn.recipe import input_files

    input_files.CACHE = tmp_path_factory.mktemp("cache")
