"""The native form of any function, from kernels that were built in different ways."""

import platform
import shutil

import pytest

from distrl.compute.cpu.build import kernel_build
from distrl.compute.cpu.instructions import TorchCall
from distrl.compute.cpu.native import Kernels, NativeProgram
from distrl.compute.program import OpRecorder

# The second has 8 floats in a vector where the first may have 16.
COMPILERS = ["", "g++ -mno-avx512f", "clang++"]
each_build = pytest.mark.parametrize("kernels", COMPILERS, indirect=True)


def built_by(compiler, cache, monkeypatch):
    if compiler:
        if not shutil.which(compiler.split()[0]) or ("avx" in compiler and platform.machine() != "x86_64"):
            pytest.skip(f"needs {compiler}")
        monkeypatch.setenv("CXX", compiler)
        monkeypatch.setenv("DISTRL_CACHE", str(cache / compiler))
    build = kernel_build()
    build.is_finished(wait=True)
    assert build.has_succeeded(), build.library.with_suffix(".log").read_text()
    return Kernels(build.library)


def native(kernels, function, *tensors):
    """Records one call. Each call of the result repeats it on whatever `tensors` hold then."""
    recorder = OpRecorder()
    program = recorder.program(recorder.run(function, tensors))
    assert program.is_plain
    return NativeProgram(program, [tensor.detach() for tensor in recorder.inputs], kernels)


def left_to_torch(program):
    return [str(one.operation) for one in program.instructions if isinstance(one, TorchCall)]
