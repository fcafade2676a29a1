import ntpath
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvs.formats.names import portable_name
from tests.support.properties import examples


@pytest.mark.parametrize(
    "name, portable",
    [
        *{"aux": "aux_", "NUL.tar.gz": "NUL_.tar.gz", "com1 .png": "com1_ .png", "LPT²": "LPT²_"}.items(),
        *{"day 1.": "day 1_", "a . ": "a___", "..": "__", "": "_", "a/b:c": "a_b_c"}.items(),
        *((name, name) for name in ("auxiliary", "com10", "my con", "v1.2", "狐")),
    ],
)
def test_only_names_that_some_system_refuses_are_changed(name, portable):
    assert portable_name(name) == portable


@examples(200)
@given(st.lists(st.sampled_from(["aux", "CON", "com", "1", ".", " ", "a", ":", "\n", "/"]), max_size=4).map("".join))
def test_python_takes_no_portable_name_for_a_reserved_one(name):
    is_reserved = getattr(ntpath, "isreserved", lambda name: PureWindowsPath(name).is_reserved())
    portable = portable_name(name)
    assert not is_reserved(portable)
    assert portable_name(portable) == portable
