from seawall.api.status import Status
from seawall.coordinator.report import Record
from seawall.telemetry.metrics import Metrics
from tests.controller.builders import sample_value

JOB = {"job_namespace": "default", "job_name": "digits"}


def observed(*statuses):
    metrics = Metrics()
    metrics.track_job("uid", "default", "digits", Record())
    for status in statuses:
        metrics.observe_job("uid", Status.model_validate(status), None)
    return lambda name, **labels: sample_value(metrics, f"seawall_{name}", JOB | labels)


def test_a_ledger_counter_is_the_jobs_total_under_any_leader():
    statuses = [{"ledger": {"seconds": {"training": seconds}}} for seconds in (100, 100, 130)]
    assert observed(*statuses)("time_seconds_total", use="training") == 130
    assert observed(statuses[-1])("time_seconds_total", use="training") == 130


def test_time_that_turns_out_to_be_start_up_is_not_counted_twice():
    value = observed({"ledger": {"seconds": {"training": 20}}}, {"ledger": {"seconds": {"startup": 25}}})
    assert [value("time_seconds_total", use=use) for use in ("training", "startup")] == [0, 25]


def test_waste_and_the_time_between_incidents():
    incident = {"number": 4, "time": "2030-01-07T08:00:00Z", "cause": "Crash", "action": "Restart"}
    seconds = {"training": 900, "checkpoint_stall": 30, "redone_work": 70, "startup": 500}
    value = observed(
        {
            "checkpoint": {"stallSeconds": 30, "mtbfSeconds": 21600, "intervalSeconds": 1200},
            "ledger": {"seconds": seconds, "runningSeconds": 1000},
            "incidents": [incident],
        }
    )
    assert round(value("waste_ratio", source="predicted"), 5) == 0.05278
    assert (value("waste_ratio", source="measured"), value("mtbf_seconds")) == (0.1, 250)


def test_a_job_that_stops_training_has_no_pace():
    running = {"phase": "Running", "pace": {"samplesPerSecond": 640}}
    assert observed(running)("samples_per_second") == 640
    assert observed(running, running | {"phase": "Succeeded"})("samples_per_second") is None
