from tests.support.chaos import RULES, SCRIPT, Chaos


def test_a_short_run_of_chaos_ends_with_the_plain_loops_model(crew):
    job = crew(SCRIPT, **RULES)
    chaos = Chaos(job, seed=3)
    chaos.run(25)
    job.assert_exact(job.finish())
    assert len(chaos.faults) >= 6
