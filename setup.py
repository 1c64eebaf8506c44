"""Builds the C++ kernel. Without a compiler the install goes on, and the torch backend serves."""

import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("diffattn/kernels/backends/cpu")

native = Extension(
    "diffattn.kernels.backends.cpu._native",
    sources=[str(SOURCES / "native.cpp")],
    depends=sorted(str(path) for path in SOURCES.iterdir() if path.suffix in (".h", ".inc")),
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-fvisibility=hidden",
        "-Wno-psabi",  # no vector crosses the library's boundary
    ],
    extra_link_args=["-pthread", "-ldl"] if sys.platform == "linux" else [],
    optional=True,
    py_limited_api=True,  # it is loaded with ctypes, so one build serves every Python
)

# MSVC has neither dlfcn.h nor GCC's vector types.
setup(
    ext_modules=[] if sys.platform == "win32" else [native],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
