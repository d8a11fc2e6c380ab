"""Any bytes give a trace that can be scaled and played, or an error that says where the file is wrong."""

import math
import re

import click
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from seawall.cli.tracefile import read_trace
from seawall.reliability import scaling
from seawall.sandbox import replay

NAMES = ["node-1", "node-2", "node-3"]
PIECES = (
    *("add", "remove", "ADD", "a", "b", "time", "ms", "seconds", "#", "---", "#REF!"),
    *("0", "7", "60000", "1e9", "1e99", "9" * 400, "0." + "0" * 320 + "1", "-1", "nan", "1.000", "\u0663"),
    *(",", ",", ";", "\t", "|", " ", '"', "\n", "\n", "\r", "\ufeff", "\x00", "\x1b[2J", "\x85", "\u2028"),
)
junk = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
times = st.sampled_from(["0", "1", "60000", "1e99", "9" * 300, "0." + "0" * 318 + "1"])
rows = st.tuples(times, st.sampled_from(["add", "add", "remove"]), st.text("abc", min_size=1, max_size=3))
lines = st.lists(st.one_of(rows.map(",".join), rows.map(",".join), junk, st.text(max_size=9)), max_size=6)
texts = st.builds(str.encode, lines.map("\n".join), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "trace.csv"


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.one_of(st.binary(max_size=40), texts, texts))
@example(b"0,add," + b"a" * 200_000)
@example(b"0,add,a\n0,remove,a\n5,add,a\n5,remove,a")
def test_any_bytes_give_a_trace_or_a_clear_error(file, content):
    file.write_bytes(content)
    try:
        trace = read_trace(str(file))
    except click.ClickException as error:
        message = error.message
    else:
        moments, sizes = zip(*trace.sizes(), strict=True)
        assert 0 == moments[0] <= moments[-1] == trace.seconds < math.inf
        assert list(moments) == sorted(moments)
        assert min(sizes) >= 0
        if trace.seconds:
            played = scaling.stretched(scaling.resized(trace, len(NAMES)), 60)
            assert all(0 <= move.seconds <= 60 for move in replay.moves(played, NAMES, notice_seconds=5))
        return
    assert re.search(r": (line \d+: |it has no rows|it is not UTF-8)", message)
    assert message.isprintable()
    assert len(message) < len(str(file)) + 800
