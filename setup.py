"""Build the Cython modules. Everything else is declared in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

FASTCORE = Path(".src/bucketwheel/fastcore")
PARADIGMS = Path(".src/bucketwheel/paradigms")
SERVER = Path(".src/bucketwheel/server")
LOADTEST = Path(".src/bucketwheel/loadtest")
JOBS = os.cpu_count() or 1
# Python's own flags ask for it, which slows the build.
DEBUG_INFO = [] if "-g" in os.environ.get("CFLAGS", "").split() else ["-g0"]

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts[1:]),
        [str(source)],
        include_dirs=[str(FASTCORE), str(folder)],
        depends=[str(header) for header in {*FASTCORE.glob("*.h"), *folder.glob("*.h")}],
        extra_compile_args=["-O2", "-std=gnu11", *DEBUG_INFO],
    )
    for folder in (FASTCORE, PARADIGMS, SERVER, LOADTEST)
    for source in sorted(folder.rglob("*.pyx"))
]

if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        ext_modules=cythonize(
            extensions,
            nthreads=JOBS,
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
