from pathlib import Path

import pytest

import unilab
from unilab.common.tracebacks import users_line


@pytest.mark.parametrize(("name", "is_the_users"), [("unilab_tasks/net.py", True), ("unilab/net.py", False)])
def test_a_folder_beside_the_package_is_the_users_whatever_its_name(name, is_the_users):
    path = Path(unilab.__file__).parents[1] / name
    with pytest.raises(ZeroDivisionError) as caught:
        exec(compile("1 / 0", path, "exec"))
    assert (users_line(caught.value) == f" at {path}:1") == is_the_users
