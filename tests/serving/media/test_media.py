"""One index of text, images and recordings, on a tiny model with the real processors."""

import base64
import shutil
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index, Media
from vecpact.index.migration.backfill import BackfillResult
from vecpact.serving.media.multimodal_model import MultimodalModel
from vecpact.utils import dependencies

from helpers import servers, stores, tiny_models
from helpers.sample_media import make_chirp, make_image, make_video_frames, write_recording
from helpers.tags import assert_tagged


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_models.save_multimodal_checkpoint(tmp_path_factory.mktemp("media") / "model")


@pytest.fixture(scope="module")
def bundle(checkpoint):
    return tiny_models.export_checkpoint(checkpoint, max_tokens=64)


@pytest.fixture(scope="module")
def embedder(bundle):
    return vecpact.load(bundle, dtype="float32")


@pytest.fixture(scope="module")
def low_resolution_embedder(checkpoint):
    """The model of `embedder` with half as many tokens for an image."""
    path = vecpact.export(checkpoint, checkpoint.with_name("low-resolution"), max_tokens=64, image_tokens=70).path
    return vecpact.load(path, dtype="float32")


@pytest.fixture
def media_directory(tmp_path):
    directory = tmp_path / "files"
    directory.mkdir()
    make_image().save(directory / "circle.png")
    make_image("square", "blue").save(directory / "square.jpg")
    write_recording(directory / "talk.wav", make_chirp(10))
    write_recording(directory / "video.mkv", make_chirp(3, start=2000), frames=make_video_frames(15))
    (directory / "note.txt").write_text("the red fox")
    return directory


def make_data_url(path, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"


def test_each_modality_matches_sentence_transformers_from_a_moved_bundle(checkpoint, bundle, media_directory, tmp_path):
    image_path = media_directory / "circle.png"
    audio_path = write_recording(media_directory / "short.wav", make_chirp(3))
    video = {
        "array": np.stack(make_video_frames(15)),
        "video_metadata": {"fps": 5, "duration": 3, "total_num_frames": 15},
    }
    reference_inputs = [
        str(image_path),
        "red fox",
        {"audio": make_chirp(3)},
        {"video": video},
        {"text": "cat", "image": str(image_path)},
    ]
    inputs = [
        Media(image_path),
        "red fox",
        Media(audio_path),
        Media(media_directory / "video.mkv"),
        Media(image_path, caption="cat"),
    ]
    expected = tiny_models.compute_reference_vectors(checkpoint, reference_inputs)
    embedder = vecpact.load(shutil.copytree(bundle, tmp_path / "moved"), dtype="float32")

    assert tiny_models.compute_min_cosine(expected, embedder.embed(inputs).vectors) >= 0.9999
    assert (expected @ expected.T - np.eye(5)).max() < 0.9999  # the threshold distinguishes the five inputs
    torch_version = version("torch").rpartition(".")[0]
    assert embedder.contract.runtime_revision.endswith(f"+media-torch-cpu-{torch_version}-float32")

    with pytest.raises(vecpact.InputError, match=r"talk\.wav is longer than the 4\.0 s"):
        embedder.embed([Media(media_directory / "talk.wav")])
    with pytest.raises(vecpact.InputError, match="which the model reserves"):
        embedder.embed([Media(image_path, caption="a <|image|>")])


def test_commands_ingest_search_and_verify_media(cli, bundle, low_resolution_embedder, media_directory):
    (media_directory / "broken.png").write_text("no")
    report = cli("ingest", "kb", "files", "--model", bundle, "--json", status=1).json
    assert report["stored"] == 5
    assert report["embedded"] == 8
    assert report["problems"][0]["file"] == "files/broken.png"
    assert cli("ingest", "kb", "files", "--json", status=1).json["embedded"] == 0

    for option, name in (("--image", "circle.png"), ("--video", "video.mkv"), ("--audio", "talk.wav")):
        best_hit = cli("search", "kb", option, media_directory / name, "--json").json[0]
        assert best_hit["id"] == f"files/{name}"
        assert best_hit["score"] == pytest.approx(1, abs=1e-3)
    assert "files/video.mkv  audio 00:00 to 00:03" in cli("search", "kb", "hi", "--where", "modality=audio").stdout

    other_bundle = low_resolution_embedder.bundle.path
    result = cli("search", "kb", "--image", media_directory / "circle.png", "--model", other_bundle, status=3)
    assert "image tokens: expected 140, got 70" in result.stderr

    variant = cli("verify", bundle, "--against", "kb", "--json").json["variants"][0]
    assert {"image", "audio", "video"} <= variant["cases"].keys()


def test_search_returns_a_span_with_its_times(embedder, media_directory, tmp_path):
    with Index.create(tmp_path / "kb", embedder) as index:
        index.ingest(vecpact.Sources(media_directory))
        (hit,) = index.search(Media(media_directory / "talk.wav", seconds=(3.333, 6.666)), k=1)
    assert hit.id == "files/talk.wav"
    assert hit.metadata == {"modality": "audio", "start_seconds": 3.333, "end_seconds": 6.666}


def test_text_model_skips_media_files_and_refuses_media_queries(other, media_directory, tmp_path):
    with Index.create(tmp_path / "kb", other) as index:
        report = index.ingest(vecpact.Sources(media_directory))
        assert report.stored == 1
        assert report.skipped == 4
        with pytest.raises(vecpact.InputError, match="embeds only text"):
            index.search(Media(media_directory / "circle.png"))


def test_host_without_torch_embeds_text_under_the_same_contract(bundle, embedder, media_directory, monkeypatch):
    monkeypatch.setattr("vecpact.serving.loading.distributions", lambda name: [])
    monkeypatch.setattr(dependencies, "find_spec", lambda name: None if name == "sentence_transformers" else True)
    text_only_embedder = vecpact.load(bundle, dtype="float32")

    assert text_only_embedder.embed(["hi"]).contract == embedder.contract
    with pytest.raises(vecpact.InputError, match=r"vecpact\[media\]"):
        text_only_embedder.embed([Media(media_directory / "circle.png")])


@pytest.mark.parametrize(
    ("name", "setting"), [("circle.png", "image_tokens"), ("video.mkv", "frame_rate"), ("talk.wav", "sample_rate")]
)
def test_probes_detect_a_changed_setting_under_the_same_contract(name, setting, bundle, media_directory, tmp_path):
    embedder = vecpact.load(bundle, dtype="float32")
    settings = embedder.spec.media_settings
    changed_settings = replace(settings, **{setting: 2 * getattr(settings, setting)})
    model = tiny_models.load_reference_model(bundle / "checkpoint")
    embedder.backend._multimodal_model = MultimodalModel(model, changed_settings)

    with Index.create(tmp_path / "kb", embedder) as index:
        with pytest.raises(vecpact.ParityError, match="probe"):
            index.ingest(vecpact.Sources(media_directory / name))
        assert index.count() == 0


@stores.all_stores
def test_migration_rereads_media_and_waits_for_missing_files(
    make_location, embedder, low_resolution_embedder, media_directory
):
    inline_audio = Media((media_directory / "talk.wav").read_bytes(), "audio")
    circle_path = media_directory / "circle.png"
    square_path = media_directory / "square.jpg"
    original_contents = {path: path.read_bytes() for path in (circle_path, square_path)}

    with Index.create(make_location("kb"), embedder) as index:
        index.ingest(vecpact.Sources(media_directory))
        index.add([Document("inline", "a cat", media=inline_audio)])
        circle_path.unlink()
        make_image("triangle").save(square_path)

        migration = vecpact.Migration(index)
        assert len(migration.plan(low_resolution_embedder).blockers) == 2
        assert migration.run(low_resolution_embedder) == BackfillResult(embedded=9, left=2)
        with pytest.raises(vecpact.Refused) as refusal:
            migration.cutover(force=True)
        assert "circle.png is missing" in str(refusal.value)
        assert "square.jpg has changed" in str(refusal.value)

        for path, content in original_contents.items():
            path.write_bytes(content)
        assert migration.run() == BackfillResult(embedded=2, left=0)
        migration.cutover(force=True)
        migration.finish()

        assert index.search(Media(circle_path))[0].score == pytest.approx(1, abs=1e-5)
        assert index.search(replace(inline_audio, caption="a cat"))[0].id == "inline"
        audit_result = vecpact.audit(index)
        assert audit_result.left == 0
        assert audit_result.embedded == 11
        assert vecpact.copy(index, make_location("copy"), embedder=embedder).embedded == 11


def test_migration_of_media_to_a_text_model_is_refused(embedder, other, media_directory, tmp_path):
    with Index.create(tmp_path / "kb", embedder) as index:
        index.ingest(vecpact.Sources(media_directory / "circle.png"))
        with pytest.raises(vecpact.Refused, match="embeds only text"):
            vecpact.Migration(index).run(other)


def test_server_embeds_texts_and_data_urls_in_one_request(embedder, media_directory):
    image_path = media_directory / "circle.png"
    image_url = make_data_url(image_path)
    body = {"input": ["hi", image_url, f"cat {image_url}", "fox"], "modality": ["text", "image", "text_image", "text"]}
    with servers.run_vecpact_server({"m": embedder}) as client:
        response = client.post("embeddings", json=body)

    actual = np.float32([entry["embedding"] for entry in response.json()["data"]])
    expected = embedder.embed(["hi", Media(image_path), Media(image_path, caption="cat"), "fox"]).vectors
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    for vectors in (actual, expected):
        assert_tagged(vectors, embedder.contract, ["hi", None, None, "fox"])


def test_server_refuses_invalid_media_inputs(embedder, media_directory):
    image_url = make_data_url(media_directory / "circle.png")
    audio_url = make_data_url(media_directory / "talk.wav", "audio/wav")
    with servers.run_vecpact_server({"m": embedder}) as client:
        cause_by_input = {
            f"{client.url}models": "Nothing is fetched",
            str(media_directory / "circle.png"): "Nothing is fetched",
            audio_url: "not readable as image",
            f"cat {image_url}": "text_image",
            image_url[:-3]: "base64",
        }
        for invalid_input, cause in cause_by_input.items():
            response = client.post("embeddings", json={"input": invalid_input, "modality": "image"})
            assert response.status_code == 400, response.text
            assert cause in response.text
        assert "longer than" in client.post("embeddings", json={"input": audio_url}).text


def test_server_stores_and_searches_media(embedder, media_directory, tmp_path):
    image_url = make_data_url(media_directory / "circle.png")
    documents = [
        {"id": "c", "text": image_url, "modality": "image"},
        {"id": "t", "text": make_data_url(media_directory / "talk.wav", "audio/wav")},
        {"id": "f", "text": "fox"},
    ]
    with servers.run_vecpact_server({"m": embedder}, index=tmp_path / "kb") as client:
        assert client.post("documents", json={"documents": documents}).json()["embedded"] == 5
        assert client.post("search", json={"query": image_url, "modality": "image"}).json()["hits"][0]["id"] == "c"


def test_ingest_through_a_server_matches_the_local_embedder(embedder, media_directory, tmp_path):
    with (
        servers.run_vecpact_server({"m": embedder}) as client,
        Index.create(tmp_path / "kb", vecpact.load(client.url)) as index,
    ):
        assert index.ingest(vecpact.Sources(media_directory)).embedded == 8
    with Index.open(tmp_path / "kb", embedder) as index:
        assert vecpact.audit(index).left == 0


def test_unusual_but_valid_files_are_stored(embedder, tmp_path):
    directory = tmp_path / "unusual"
    directory.mkdir()
    for size in ((1, 1), (3, 5000), (5000, 1)):
        make_image(size=size).save(directory / f"{size}.png")
    write_recording(directory / "click.wav", make_chirp(0.002))
    write_recording(directory / "silence.wav", np.zeros(16_000, np.float32))
    write_recording(directory / "nan.wav", np.full(16_000, np.nan, np.float32))
    write_recording(directory / "voice only.mp4", make_chirp(1))
    write_recording(directory / "still.mp4", frames=make_video_frames(1, (4, 3)))

    with Index.create(tmp_path / "kb", embedder) as index:
        report = index.ingest(vecpact.Sources(directory))
    assert report.stored == 8
    assert report.problems == []
