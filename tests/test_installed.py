"""What counts as installed."""

import json
import os
import site
import sysconfig

import numpy
from hypothesis import given
from hypothesis import strategies as st

from runner.installed import is_installed, is_standard_library, package_folder

PACKAGES = sysconfig.get_path("purelib")
NAME = os.path.basename(PACKAGES)
LOOKALIKES = ["ml-packages", "-packages", "packages", f"my{NAME}", f"{NAME}2", f"{NAME}.py", "lib", "a b"]
PATHS = st.lists(st.sampled_from(LOOKALIKES), min_size=1, max_size=5).map("/".join)


def test_real_modules_are_told_apart():
    assert package_folder(numpy.__file__) == PACKAGES and not is_standard_library(numpy.__file__)
    assert is_standard_library(json.__file__) and not is_installed(json.__file__)
    assert not is_installed(__file__) and not is_standard_library(__file__)
    assert all(map(is_installed, [*site.getsitepackages(), site.getusersitepackages()]))


@given(PATHS, PATHS)
def test_only_a_whole_name_makes_a_package_folder(above, below):
    assert not is_installed(f"/{above}/{below}")
    assert package_folder(f"/{above}/{NAME}/{below}") == f"/{above}/{NAME}"
    assert is_standard_library(f"{sysconfig.get_path('stdlib')}/{below}")
    assert not is_standard_library(f"{sysconfig.get_path('stdlib')}/{NAME}/{below}")
