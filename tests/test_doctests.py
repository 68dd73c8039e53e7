import doctest
import importlib
import pkgutil

import pytest

import omegabuffer
import omegabuffer.agents
import omegabuffer.supervised

PACKAGES = (omegabuffer, omegabuffer.agents, omegabuffer.supervised)
MODULE_NAMES = {
    module.name
    for package in PACKAGES
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
}


def has_doctests(module_name):
    with open(importlib.util.find_spec(module_name).origin, encoding="utf-8") as source:
        return ">>> " in source.read()


@pytest.mark.parametrize("module_name", sorted(filter(has_doctests, MODULE_NAMES)))
def test_doctests_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(importlib.import_module(module_name))
    assert result.attempted > 0
    assert result.failed == 0
