import obstore
import pytest
from obstore.exceptions import AlreadyExistsError, GenericError, PermissionDeniedError
from obstore.store import S3Store


def bucket(s3, **overrides):
    config = {
        "access_key_id": s3.env["AWS_ACCESS_KEY_ID"],
        "secret_access_key": s3.env["AWS_SECRET_ACCESS_KEY"],
        "endpoint": s3.env["AWS_ENDPOINT_URL"],
    }
    return S3Store(
        "checkpoints",
        config=config | overrides,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )


def test_a_create_only_put_is_refused_the_second_time(s3):
    obstore.put(bucket(s3), "sandbox/once", b"first", mode="create")
    with pytest.raises(AlreadyExistsError):
        obstore.put(bucket(s3), "sandbox/once", b"second", mode="create")


def test_a_wrong_key_is_refused(s3):
    with pytest.raises(PermissionDeniedError):
        obstore.put(bucket(s3, secret_access_key="wrong"), "sandbox/refused", b"")


def test_objects_and_address_survive_a_restart(s3):
    obstore.put(bucket(s3), "sandbox/kept", b"kept")
    s3.stop()
    try:
        with pytest.raises(GenericError):
            obstore.get(bucket(s3), "sandbox/kept")
    finally:
        s3.start()
    assert obstore.get(bucket(s3), "sandbox/kept").bytes() == b"kept"
