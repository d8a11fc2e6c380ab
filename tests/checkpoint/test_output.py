"""Output files come back under their own names, or the job is told that they cannot be stored."""

import pytest

from seawall.checkpoint.output.download import download_output

SPACES = {
    "ideographic space": "模型\u3000最終.pt",
    "no-break space": "run\u00a01/model.pt",
    "narrow no-break space": "plots/at 9.41\u202fAM.png",
    "zero-width non-joiner": "Auf\u200clage.csv",
    "at the ends": "\u3000model\u00a0",
}


def write(directory, files):
    for text, name in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize("on_s3", [False, True], ids=["directory", "s3"])
def test_names_with_unusual_spaces_come_back_the_same(request, tmp_path, on_s3):
    pod = request.getfixturevalue("new_s3_pod" if on_s3 else "new_pod")()
    assert not pod.run(pod.service.upload_output(write(tmp_path / "output", SPACES)))
    secret = request.getfixturevalue("s3").env if on_s3 else {}
    fetched = download_output(pod.state.output_uri, tmp_path / "fetched", secret)
    assert {path.read_text(): str(path.relative_to(tmp_path / "fetched")) for path in fetched} == SPACES
    assert pod.state.warnings == ()


@pytest.mark.parametrize(
    ("name", "why"),
    [
        pytest.param("a\nb", "control character", id="a newline"),
        pytest.param("caf\udce9", "not UTF-8", id="Latin-1"),
        pytest.param("/".join(["x" * 250] * 5), "over 1024 bytes", id="too long"),
    ],
)
def test_a_file_that_cannot_be_stored_is_named_and_the_others_are_kept(new_pod, tmp_path, name, why):
    pod = new_pod()
    (problem,) = pod.run(pod.service.upload_output(write(tmp_path / "output", {"a": name, "b": "model.pt"})))
    assert why in problem
    assert [path.name for path in download_output(pod.state.output_uri, tmp_path / "back", {})] == [
        "model.pt"
    ]


@pytest.mark.parametrize("on_s3", [False, True], ids=["directory", "s3"])
def test_a_second_ending_sets_aside_what_only_the_first_had(request, tmp_path, on_s3):
    pod = request.getfixturevalue("new_s3_pod" if on_s3 else "new_pod")()
    secret = request.getfixturevalue("s3").env if on_s3 else {}

    def stored(uri, folder):
        paths = download_output(uri, tmp_path / folder, secret)
        return {path.read_text(): str(path.relative_to(tmp_path / folder)) for path in paths}

    only_first = {"best": "top/epoch=3 [100%] #1.ckpt", "file": "model"}
    first = only_first | {"old": "a [1] 5%.txt"}
    second = {"better": "top/epoch=9.ckpt", "folder": "model/weights", "new": "a [1] 5%.txt"}
    pod.run(pod.service.upload_output(write(tmp_path / "first", first)))
    assert pod.state.warnings == ()
    pod.run(pod.service.upload_output(write(tmp_path / "second", second)))

    former_uri = "/former/".join(pod.state.output_uri.rsplit("/output/", 1))
    assert stored(pod.state.output_uri, "result") == second
    assert stored(former_uri, "former") == only_first
    (warning,) = pod.state.warnings
    assert "2 file(s)" in warning
    assert former_uri in warning
