import uuid

import fsspec
import pytest


@pytest.fixture(scope="session")
def s3():
    """One server for all tests, since fsspec keeps its connections."""
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        yield
    server.stop()


@pytest.fixture(params=["memory", "s3"])
def bucket(request):
    if request.param == "s3":
        request.getfixturevalue("s3")
    url = f"{request.param}://{uuid.uuid4().hex}"
    fsspec.filesystem(request.param).mkdir(url)
    return url
