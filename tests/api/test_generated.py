import pytest

from seawall.api import generate


@pytest.mark.parametrize("path", generate.FILES)
def test_a_generated_file_is_current(path, request):
    assert (request.config.rootpath / path).read_text("utf-8") == generate.render(path), "run `make generate`"
