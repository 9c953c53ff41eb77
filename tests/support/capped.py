"""Runs a function of a test module in a child process, under a cap on memory and on time.

outcomes = run_capped(read_a_mutated_file, range(100))
"""

import faulthandler
import importlib.util
import inspect
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_WAIT_FACTOR = 10  # a case that waits uses no CPU, so it also has this many times its seconds on the clock


def run_capped(function, cases, megabytes=512, cpu_seconds=20):
    """Returns `function(case)` for each case, and fails the test with the first case that breaks.

    The function is at the top level of its module. Cases and results travel as JSON. The child may take
    `megabytes` more than it has after importing that module, and `cpu_seconds` for each case.
    """
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on a process's memory")
    cases = list(cases)
    job = [inspect.getfile(function), function.__name__, cases, megabytes, cpu_seconds]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.NamedTemporaryFile("r") as results:
        child = subprocess.run(
            [sys.executable, __file__, results.name],
            input=json.dumps(job).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
        )
        done = [json.loads(line) for line in results]
    if child.returncode or len(done) < len(cases):
        place = f"at case {cases[len(done)]!r}" if len(done) < len(cases) else "after its last case"
        ending = "ran out of CPU time" if child.returncode == -signal.SIGPROF else "broke"
        output = child.stdout.decode(errors="replace")[-6000:]
        pytest.fail(f"{function.__name__} {ending} {place} (status {child.returncode}):\n{output}", False)
    return done


def _cap_memory(megabytes):
    """Unlike the address space, the data size leaves out libraries and what malloc merely reserves."""
    kilobytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    most = (kilobytes << 10) + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def _main(results_path):
    path, name, cases, megabytes, cpu_seconds = json.load(sys.stdin)
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, name)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # says where it was, and then dies, even inside C code
    _cap_memory(megabytes)
    with open(results_path, "w", buffering=1) as results:
        for case in cases:
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            faulthandler.dump_traceback_later(cpu_seconds * _WAIT_FACTOR, exit=True)
            results.write(json.dumps(function(case)) + "\n")
    signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    _main(sys.argv[1])
