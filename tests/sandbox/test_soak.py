"""The soak's own rules. `make soak` runs it."""

import pytest

from tests.support import soak, soak_faults


def test_a_seed_fixes_the_faults_and_every_kind_comes():
    faults = soak_faults.schedule(1800, seed=1)
    assert faults == soak_faults.schedule(1800, seed=1) != soak_faults.schedule(1800, seed=2)
    assert {each.kind for each in faults} == {*soak_faults.NODE_FAULTS, *soak_faults.SERVERS}
    assert max(each.at for each in faults if each.kind == "operator") < 600


@pytest.mark.parametrize(
    ("usage", "grown"),
    [
        pytest.param(lambda second: (min(second, 90), 1, 20), [], id="warming up"),
        pytest.param(lambda second: (90 + 50 * (second == 1100), 1, 20), [], id="a spike"),
        pytest.param(lambda second: (90 + second / 100, 1, 20), ["MB"], id="0.6 MB a minute"),
        pytest.param(
            lambda second: (90, 1, second // 30), ["descriptors"], id="a socket for every other fault"
        ),
    ],
)
def test_what_counts_as_growth(usage, grown):
    assert soak.grown([(second, *usage(second)) for second in range(1200)]) == grown
