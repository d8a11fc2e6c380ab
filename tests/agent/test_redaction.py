from tests.support.crew import NO_RETRIES, script


def test_a_traceback_reaches_the_coordinator_without_the_jobs_secrets(crew):
    crew.journal.arm("crash", "body", text="401 for the token hf_abcdef")
    job = crew(script(), env={"HF_TOKEN": "hf_abcdef"}, max_workers=1, **NO_RETRIES)
    assert not job.outcome().succeeded
    assert "401 for the token [secret]" in job.incidents[1].evidence
    assert "hf_abcdef" not in repr([job.report, job.announcements])
