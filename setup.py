"""Build the Cython modules. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

FASTCORE = Path(".src/bucketwheel/fastcore")
LOADTEST = Path(".src/bucketwheel/loadtest")
JOBS = os.cpu_count() or 1

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts[1:]),
        [str(source)],
        include_dirs=[str(FASTCORE), str(folder)],
        depends=[str(header) for header in {*FASTCORE.glob("*.h"), *folder.glob("*.h")}],
        extra_compile_args=["-O2", "-std=gnu11"],
    )
    for folder in (FASTCORE, LOADTEST)
    for source in sorted(folder.rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=[".src"],
        compiler_directives={
            "language_level": 3,
            "freethreading_compatible": True,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
    options={"build_ext": {"parallel": JOBS}},
)
