"""Builds C++ kernels by themselves, in the working directory."""

import ctypes
import os
import shutil
import subprocess
import sys


def compiled(source, lanes, *more_flags):
    compiler, library = shutil.which("g++") or "clang++", os.path.abspath("kernel.so")
    flags = ["-O1", "-std=c++17", "-shared", "-fPIC", f"-DDISTRL_LANES={lanes}", "-xc++", "-", "-o", library]
    flags += ["-fopenmp"] if shutil.which("g++") and sys.platform == "linux" else []
    subprocess.run([compiler, *more_flags, *flags], input=source, text=True, check=True)
    return ctypes.CDLL(library)
