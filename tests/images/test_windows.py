import contextlib
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvcd_sdk.errors import OptionError
from medvcd_sdk.images import parse_window, read_image

HU = np.arange(-1000, 1000).reshape(40, 50)


@pytest.mark.parametrize(
    ("text", "window"),
    [
        (" Soft Tissue ", "soft-tissue"),
        ("40,400", (40, 400)),
        ("(−600, 1500)", (-600, 1500)),
        ("lung,soft_tissue,BONE", ("lung", "soft-tissue", "bone")),
        ("lung,40,400,brain", ("lung", (40, 400), "brain")),
    ],
)
def test_typed_windows(text, window):
    assert parse_window(text) == window
    assert read_image(HU, window=text) == read_image(HU, window=window)


@pytest.mark.parametrize(
    "window",
    [
        "",
        "liver",
        "40",
        "40,0",
        "nan,4",
        "lung,bone",
        "1,2,3",
        40,
        (1500, -600),
        (1, 2, 3),
        [],
        (10**400, 1),
        reduce(lambda inner, _: [inner], range(5000), []),
    ],
)
def test_bad_windows(window):
    with pytest.raises(OptionError, match="window"):
        read_image(HU, window=window)


@given(st.floats(-1e6, 1e6), st.floats(1e-6, 1e6))
def test_a_pair_survives_typing(centre, width):
    assert parse_window(f"{centre},{width}") == (centre, width)


@given(st.lists(st.sampled_from(["lung", "40", "-1", "inf", " "]) | st.text(), max_size=6))
def test_any_text_is_a_window_or_an_option_error(words):
    with contextlib.suppress(OptionError):
        window = parse_window(",".join(words))
        assert isinstance(window, str) or len(window) in (2, 3)
