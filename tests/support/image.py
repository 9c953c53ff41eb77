"""A Dockerfile, followed without a container engine. Bubblewrap gives its steps a root of their own.

What it would download comes from this machine: the base image is /usr, and the libraries are the tests' own.
"""

import fnmatch
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from commands import PATIENCE
from programs import program

_OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads the second the wrong way round


class Image:
    def __init__(self, root):
        self._bwrap = program("bwrap")
        trial = [self._bwrap, "--ro-bind", "/", "/", "--unshare-net", "--unshare-pid", "true"]
        if os.geteuid() or subprocess.run(trial, capture_output=True).returncode:
            pytest.skip("needs root, with the right to make namespaces")
        self.root, self.directory, self.user = root, "/", "0:0"
        self.environment = {"PATH": "/usr/sbin:/usr/bin"}
        self.entrypoint, self.command = [], []
        root.chmod(0o755)
        for name in ("/etc", "/tmp", sys.base_prefix):  # bubblewrap would make the last for root alone
            self.path(name).mkdir(parents=True)
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")

    def build(self, dockerfile, context):
        """On top of what the image holds. Of several stages, it follows the last."""
        arguments = {}
        last_stage = re.split(r"^FROM .*", dockerfile.replace("\\\n", ""), flags=re.MULTILINE)[-1]
        for verb, rest in re.findall(r"^([A-Z]+) (.*)", last_stage, flags=re.MULTILINE):
            match verb:
                case "ARG":
                    arguments.update([rest.split("=")])
                case "ENV":
                    expanded = re.sub(r"\$(\w+)", lambda name: self.environment[name[1]], rest)
                    self.environment.update(pair.split("=") for pair in shlex.split(expanded))
                case "RUN":
                    self._run(rest, arguments)
                case "COPY":
                    self._copy(context, *rest.split())
                case "WORKDIR":
                    self.directory = rest
                    self.path(rest).mkdir(parents=True, exist_ok=True)
                case "USER":
                    self.user = rest
                case "ENTRYPOINT":
                    self.entrypoint = json.loads(rest)
                case "CMD":
                    self.command = json.loads(rest)
                case _:
                    raise NotImplementedError(verb)

    def path(self, inside):
        return self.root / Path(self.directory, inside).relative_to("/")

    def sandbox(self):
        """The start of a command that runs in the image."""
        borrowed = {
            "/usr": "/usr",
            sys.base_prefix: sys.base_prefix,
            "/opt/lent": sysconfig.get_path("purelib"),
        }
        return [
            *(self._bwrap, "--bind", self.root, "/", "--dev", "/dev", "--proc", "/proc"),
            *(word for inside, outside in borrowed.items() for word in ("--ro-bind", outside, inside)),
            *("--unshare-net", "--unshare-pid", "--unshare-uts", "--die-with-parent"),
            *("--cap-add", "ALL", "--chdir", self.directory),
        ]

    def _run(self, line, arguments):
        if "apt-get" in line:
            if "tini" in line.split():
                self.path("/opt/debian").mkdir(parents=True)
                shutil.copy(program("tini"), self.path("/opt/debian"))
                self.environment["PATH"] += ":/opt/debian"
        elif made := re.match(r'python3 -m venv (\S+) && pip install "torch', line):
            place = self.path(made[1])
            venv.create(place, symlinks=True)
            (next(place.glob("lib/*/site-packages")) / "lent.pth").write_text("/opt/lent\n")
            (place / "bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
            (place / "bin/pip").chmod(0o755)
        else:
            command, environment = (
                [*self.sandbox(), "sh", "-c", line],
                self.environment | arguments | _OFFLINE,
            )
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
            assert done.returncode == 0, done.stdout + done.stderr

    def _copy(self, context, source, target):
        if (context / source).is_file():
            shutil.copy(context / source, self.path(target))
        else:
            copy_context(context, self.path(target))


def copy_context(context, target):
    """What .dockerignore lets through. The last rule that matches a path, or a directory above it, holds."""
    lines = (context / ".dockerignore").read_text().splitlines()
    rules = [(line.strip("!/"), line[0] != "!") for line in lines if line and line[0] != "#"]

    def matches(pattern, parts):
        places = parts if pattern.startswith("**/") else parts[:1]
        return bool(fnmatch.filter(places, pattern.removeprefix("**/")))

    def is_left_out(path):
        parts = path.relative_to(context).parts
        return next((verdict for pattern, verdict in reversed(rules) if matches(pattern, parts)), False)

    shutil.copytree(context, target, ignore=lambda at, names: [n for n in names if is_left_out(Path(at, n))])
