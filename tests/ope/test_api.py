import importlib
import inspect
import pkgutil
import subprocess
import sys

import distrl


def test_distrl_ope_is_still_the_function_after_the_packages_modules_were_imported():
    package = importlib.import_module("distrl.ope")
    names = [module.name for module in pkgutil.walk_packages(package.__path__, "distrl.ope.")]
    assert "distrl.ope.models.fqe" in names
    for name in names:
        importlib.import_module(name)
    assert inspect.isfunction(distrl.ope) and distrl.ope is package.ope


def test_importing_distrl_loads_none_of_the_packages_modules():
    code = "import sys, distrl; print([name for name in sys.modules if name.startswith('distrl.ope.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
