"""Inputs that are nearly right, since wholly random ones never get past a parser's first check.

The default run is short and seeded. `SEAWALL_FUZZ_EXAMPLES=20000 pytest tests/fuzz` tries that many new ones.
"""

import copy
import math
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EXAMPLES = int(os.environ.get("SEAWALL_FUZZ_EXAMPLES", 0))

fuzzing = settings(
    max_examples=_EXAMPLES or 60,
    derandomize=not _EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

ODD = [None, True, 0, -1, 2**63, 10**400, 0.5, math.nan, math.inf, "", "1e999999999", "\0", "\ud800", [], {}]
JSON = st.recursive(
    st.sampled_from(ODD) | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
).map(copy.deepcopy)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def altered(draw, original):
    """Parsed JSON with a few values replaced, removed or repeated."""
    value = copy.deepcopy(original)
    for _ in range(draw(st.integers(1, 3))):
        if places := list(_places(value)):
            owner, key = places[draw(st.integers(0, len(places) - 1))]
            match draw(st.sampled_from(["replace", "replace", "remove", "repeat"])):
                case "replace":
                    owner[key] = draw(JSON)
                case "remove":
                    del owner[key]
                case "repeat":
                    owner[key] = (
                        copy.deepcopy(owner[key]) + owner[key]
                        if isinstance(owner[key], list)
                        else [owner[key]]
                    )
    return value


@st.composite
def spliced(draw, original, pieces):
    """Text or bytes with a few stretches replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(original)))
        original = original[:start] + draw(pieces) + original[start + draw(st.integers(0, 8)) :]
    return original


def made_of(*pieces, most=12):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=most).map("".join)
