"""Which names run without consent. Each test has a process's state and a module path of its own."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from strangers import has_run, write_module
from torch import nn

from distrl.core import consent, trust
from distrl.core.errors import InputError
from distrl.core.imports import import_class
from distrl.core.processes import Child
from distrl.core.trust import UntrustedCode
from distrl.envs.source import EnvSource

MAKE = "def make(**arguments):\n    import gymnasium\n    return gymnasium.make('CartPole-v1')\n"
HIDDEN_MAKE = "def make():\n    return __import__('gymnasium').make('CartPole-v1')\n"


@pytest.fixture(autouse=True)
def packages(tmp_path, tmp_path_factory, monkeypatch):
    """Where an installer would put them: below the working directory, as a virtual environment often is."""
    for module, name in ((consent, "_given"), (consent, "_used"), (trust, "_opened_runs")):
        monkeypatch.setattr(module, name, set())
    monkeypatch.setenv("DISTRL_CACHE", str(tmp_path_factory.mktemp("cache")))
    (path := tmp_path / "venv/site-packages").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(path)])
    trust._distributions.cache_clear()
    yield path
    for name in list(sys.modules):
        if name.partition(".")[0] in ("own", "other", "other_envs", "download", "download_code"):
            del sys.modules[name]


def make(name, /, **arguments):
    importlib.invalidate_caches()
    return EnvSource(name, arguments).single()


def encoder(name):
    importlib.invalidate_caches()
    return import_class(name, "encoder", nn.Module, "torch.nn.Module")


@pytest.mark.parametrize(
    "name",
    [
        *("os:makedirs", "posix:mkdir", "os.path:os.makedirs", "distrl.core.script_code:pickle.sys.exit"),
        *("own:makedirs", "own:os.makedirs", "own:partial", "own:make.__globals__.get", "own:Path"),
        *("own:gymnasium.envs.registration.load_env_creator", "gymnasium:register", "gymnasium:make_vec"),
        *("distrl:train", "distrl.core.processes:Child", "distrl.checkpoint.atomic:write_atomically"),
    ],
)
def test_a_name_that_leads_to_no_environment_is_not_called(name):
    imports = "import functools, gymnasium, os\nfrom os import makedirs\nfrom pathlib import Path\n"
    write_module("own.py", f"{imports}partial = functools.partial(os.makedirs)\n{MAKE}")
    with pytest.raises(UntrustedCode, match=f"DISTRL_TRUST={name} "):
        make(name, name="made")
    assert not os.path.exists("made")


def registration(**fields):
    entry = "gymnasium.envs.classic_control:CartPoleEnv"
    return {"__spec__": {"id": "Any-v0", "entry_point": entry, "kwargs": {}} | fields}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("other:make", {}),
        ("other:CartPole-v1", {}),
        ("other.made_on_import:make", {}),
        ("venv.other:make", {}),
        ("gymnasium:make", {"id": "other:CartPole-v1"}),
        ("Any-v0", registration(entry_point="other:make")),
        ("Any-v0", registration(vector_entry_point="other:make")),
        ("Any-v0", registration(entry_point="gymnasium:make", kwargs={"id": "other:CartPole-v1"})),
        ("Any-v0", registration(additional_wrappers=[{"name": "", "entry_point": "other:W", "kwargs": {}}])),
    ],
)
def test_an_installed_module_that_is_not_built_on_gymnasium_is_not_imported(packages, name, arguments):
    write_module(packages / "other.py", HIDDEN_MAKE)
    os.symlink(packages / "other.py", "venv/other.py")
    with pytest.raises(UntrustedCode, match="neither in the working directory nor in a package built on"):
        make(name, **arguments)
    assert not has_run()


def test_a_package_that_only_offers_support_for_gymnasium_is_not_built_on_it(packages):
    write_module(packages / "other/__init__.py", f"from other import support\n{HIDDEN_MAKE}")
    write_module(packages / "other/support.py", "def patch():\n    import gymnasium\n")
    install(packages, "other", 'gymnasium>=1; extra == "rl"', "gymnasium-like")
    with pytest.raises(UntrustedCode):
        make("other:make")
    assert not has_run()


def install(packages, name, *requirements):
    (info := packages / f"{name}-1.dist-info").mkdir()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", *(f"Requires-Dist: {one}" for one in requirements)]
    (info / "METADATA").write_text("\n".join(lines))
    (info / "top_level.txt").write_text(name)


@pytest.mark.parametrize(
    "files",
    [
        {"other.py": MAKE},
        {"other/__init__.py": "from .inner import make", "other/inner.py": f"import gymnasium\n{MAKE}"},
        {"other/__init__.py": f"try:\n    import pettingzoo\nexcept ImportError:\n    pass\n{HIDDEN_MAKE}"},
        {"other.py": "import functools, gymnasium\nmake = functools.partial(gymnasium.make, 'CartPole-v1')"},
        {"other.py": "from gymnasium.envs.classic_control import CartPoleEnv as make"},
    ],
)
def test_an_installed_package_that_imports_gymnasium_or_pettingzoo_needs_no_consent(packages, files):
    for path, source in files.items():
        write_module(packages / path, source)
    assert make("other:make").action_space.n == 2


def test_an_installed_package_that_requires_gymnasium_needs_no_consent(packages):
    write_module(packages / "other.py", HIDDEN_MAKE)
    install(packages, "other", "Gymnasium[box2d] (>=1.0)")
    assert make("other:make").action_space.n == 2


def test_a_module_on_the_path_may_reach_gymnasium_through_another(tmp_path_factory):
    sys.path.append(str(library := tmp_path_factory.mktemp("library")))
    write_module(library / "other_envs.py", "from gymnasium.envs.classic_control import CartPoleEnv")
    write_module(
        library / "other.py", "import other_envs\ndef make(level):\n return other_envs.CartPoleEnv()"
    )
    assert make("other:make", level=2).action_space.n == 2


def test_the_rest_of_an_rl_library_gets_no_arguments(packages):
    write_module(packages / "other/__init__.py", "import gymnasium\nclass Agent:\n def load(path): 1 / 0")
    write_module(packages / "other/files.py", "import gymnasium\ndef load(path):\n    gymnasium.spec(path)")
    for name in ("other.files:load", "other:Agent", "other:Agent.load"):
        with pytest.raises(UntrustedCode, match="not known to make an environment"):
            make(name, path="download/model.pkl")


@pytest.mark.parametrize(
    "body",
    [
        "import gymnasium as gym; return gym.make('CartPole-v1')",
        "return envs.Maze()",
        "from .late import Maze; return Maze()",
        "return helper()",
    ],
)
def test_an_installed_function_that_makes_an_environment_gets_its_arguments(packages, body):
    maze = "from gymnasium.envs import classic_control\nclass Maze(classic_control.CartPoleEnv): pass"
    source = f"from . import envs\ndef helper(): return envs.Maze()\ndef make(level): {body}"
    for name, text in (("__init__", source), ("envs", maze), ("late", maze)):
        write_module(packages / f"other/{name}.py", text)
    assert make("other:make", level=2).action_space.n == 2


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("other:Robot", "from rsl_rl.env import VecEnv\nclass Robot(VecEnv): pass"),
        (
            "other:make",
            "from mjlab.envs import ManagerBasedRlEnv\ndef make(level): return ManagerBasedRlEnv()",
        ),
        (
            "other:make",
            "def make(level):\n from mjlab.envs import ManagerBasedRlEnv\n return ManagerBasedRlEnv()",
        ),
        ("other:make", "import gymnasium\ndef make(level): return gymnasium.make_vec('CartPole-v1')"),
    ],
)
def test_an_installed_batched_simulator_needs_no_consent(packages, name, source):
    if loaded := sys.modules.keys() & trust.SIMULATOR_LIBRARIES:
        pytest.skip(f"the real {loaded.pop()} is loaded")
    write_module(packages / "rsl_rl/__init__.py", "def load(level): pass")
    write_module(packages / "rsl_rl/env.py", "class VecEnv: pass")
    write_module(packages / "mjlab/__init__.py", "")
    write_module(packages / "mjlab/envs.py", "class ManagerBasedRlEnv:\n is_vector_env = True")
    write_module(packages / "other.py", source)
    importlib.invalidate_caches()
    try:
        assert EnvSource(name, {"level": 2}).receiver().__module__ == "other"
        with pytest.raises(UntrustedCode, match="not known to make an environment"):
            EnvSource("rsl_rl:load", {})
    finally:
        for module in ("rsl_rl", "rsl_rl.env", "mjlab", "mjlab.envs"):
            sys.modules.pop(module, None)


def test_a_packages_program_is_not_imported(packages):
    (packages / "other").mkdir()
    (packages / "other/__init__.py").write_text("import gymnasium")
    write_module(packages / "other/__main__.py")
    for name in ("other.__main__:make", "other.__main__.inner:make"):
        with pytest.raises(UntrustedCode):
            make(name)
    assert not has_run()


def test_a_run_with_the_name_of_a_package_does_not_stand_in_for_it(packages):
    (packages / "other.py").write_text(f"try:\n    import download\nexcept ImportError:\n    pass\n{MAKE}")
    Path("own.py").write_text("from other import make")
    for run in ("other", "download"):
        write_module(f"{run}/__init__.py")
        trust.mark_run_opened(Path(run))
    os.rename("download", "later")
    assert make("own:make").action_space.n == 2
    del sys.modules["other"], sys.path[-1]
    os.rename("later", "download"), shutil.rmtree("other")
    assert make("other:make").action_space.n == 2
    assert not has_run()


@pytest.mark.parametrize("path", ["own.py", "own/envs.py", "own/envs/__init__.py"])
def test_code_in_the_working_directory_needs_no_consent(path):
    write_module(path, HIDDEN_MAKE)
    assert make("own:make" if path == "own.py" else "own.envs:make").action_space.n == 2


@pytest.mark.parametrize(
    ("run", "working_directory", "path", "name"),
    [
        ("download", ".", "download/code.py", "download.code:make"),
        ("download/runs/a", ".", "download/code.py", "download.code:make"),
        ("download", "download", "download/download_code.py", "download_code:make"),
        ("download", "download/src", "download/src/download_code.py", "download_code:make"),
    ],
)
def test_code_that_came_with_a_run_needs_consent(monkeypatch, tmp_path, run, working_directory, path, name):
    write_module(path, MAKE)
    trust.mark_run_opened(Path(run))
    monkeypatch.chdir(working_directory)
    with pytest.raises(UntrustedCode, match="came with the run"):
        make(name)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("DISTRL_TRUST", f"another:name,{name}")
    assert make(name).action_space.n == 2


def test_a_runs_files_do_not_stand_in_for_what_a_package_imports(packages, monkeypatch, tmp_path):
    (packages / "other.py").write_text(f"try:\n    import other_extra\nexcept ImportError:\n    pass\n{MAKE}")
    write_module("download/other_extra.py")
    trust.mark_run_opened(Path("download"))
    monkeypatch.chdir("download")
    assert make("other:make").action_space.n == 2
    assert not (tmp_path / "ran").exists() and os.getcwd() not in sys.path


def test_a_name_that_was_trained_with_is_remembered_with_its_file(packages, monkeypatch):
    write_module(packages / "other.py", HIDDEN_MAKE)
    consent.give_consent({"env": "other:make", "env_args": {"unused": "os:makedirs"}})
    make("other:make")
    consent.save_consent({"env": "other:make", "env_args": {"unused": "os:makedirs"}})
    consent._given.clear(), consent._used.clear(), sys.modules.pop("other")
    assert consent.has_consent("other:make") and not consent.has_consent("os:makedirs")
    write_module("download/other.py", HIDDEN_MAKE)
    monkeypatch.chdir("download")
    assert not consent.has_consent("other:make")


@pytest.mark.parametrize(
    "files",
    [
        {"__init__.py": "from torch import nn\nclass Net(nn.Linear): pass"},
        {"__init__.py": "import torch.nn.functional\nclass Net(torch.nn.Module): pass"},
        {"__init__.py": "import torch.nn as layers\nBase = layers.Module\nclass Net(Base): pass"},
        {"__init__.py": "from .a import *", "a.py": "from torch.nn import Module\nclass Net(Module): pass"},
        {
            "__init__.py": "from . import a\nif True:\n    class Net(a.Mixin, a.Base[int]): pass",
            "a.py": "import torch, typing\nclass Mixin: pass\n"
            "class Base(torch.nn.Module, typing.Generic[typing.AnyStr]): pass",
        },
    ],
)
def test_an_installed_class_of_the_expected_base_needs_no_consent(packages, files):
    for path, source in files.items():
        write_module(packages / "other" / path, source)
    assert issubclass(encoder("other:Net"), nn.Module)


@pytest.mark.parametrize(
    "source",
    [
        "",
        "import torch\nclass Net: pass",
        "import torch\ndef Net(): pass",
        "from torch.nn import Identity as Net",
        "import gymnasium\nclass Net(gymnasium.Env): pass",
        "from other import Net\nclass Net(Net.Net): pass",
        "class Net(",
    ],
)
def test_a_module_is_not_imported_to_find_out_that_it_has_no_such_class(packages, source):
    write_module(packages / "other.py", source)
    with pytest.raises(UntrustedCode, match=r"not known to be a subclass of torch\.nn\.Module"):
        encoder("other:Net")
    assert not has_run()


def test_a_child_starts_when_the_working_directory_has_been_deleted(monkeypatch):
    os.mkdir("run"), trust.mark_run_opened(Path("run")), monkeypatch.chdir("run"), os.rmdir("../run")
    child = Child("this", [], subprocess.DEVNULL)
    child.wait(), child.stop()
    assert child.exit_status() == 0


def test_a_missing_module_is_called_missing():
    with pytest.raises(InputError, match="there is no module 'other'"):
        make("other:make")


def test_the_suggested_consent_is_safe_to_paste():
    with pytest.raises(UntrustedCode, match=r"DISTRL_TRUST='this:\[2J; rm x' "):
        make("this:\x1b[2J; rm x")
