"""EmbeddingGemma 2 on drawn shapes and synthesized speech."""

import wave
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import vecpact
from vecpact import Media
from vecpact.serving.hub import resolve_checkpoint

from helpers import sample_media, tiny_models

pytestmark = pytest.mark.models

MODEL = "google/embeddinggemma-2"
VOICE_REPOSITORY = "rhasspy/piper-voices"
VOICE_FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
COLOR_BY_SHAPE = {"circle": "red", "square": "blue", "triangle": "green"}
TRANSCRIPTS = {
    "budget": "We have spent too much this quarter, so the marketing budget will be cut by ten percent.",
    "weather": "Tomorrow will bring heavy rain and strong wind along the coast, so take an umbrella.",
}
RECIPE = "Mix flour, water and yeast, let the dough rise, and put it in a hot oven."
EXPECTED_ID_BY_QUERY = {
    "a red circle": "photos/red circle.png",
    "a blue square": "photos/blue square.png",
    "a green triangle": "photos/green triangle.png",
    "reducing the money for advertising": "meetings/budget.wav",
    "is a storm coming?": "meetings/weather.wav",
    "a black ball moving on yellow": "meetings/ball.mkv",
    "how to bake bread": "notes/loaf.txt",
}


def write_speech(directory):
    from piper import PiperVoice

    model_path = hf_hub_download(VOICE_REPOSITORY, VOICE_FILE)
    config_path = hf_hub_download(VOICE_REPOSITORY, f"{VOICE_FILE}.json")
    voice = PiperVoice.load(model_path, config_path)
    for name, transcript in TRANSCRIPTS.items():
        with wave.open(str(directory / f"{name}.wav"), "wb") as writer:
            voice.synthesize_wav(transcript, writer)


def make_moving_ball_frames():
    ball = sample_media.make_image("circle", "black", (320, 120), background="yellow")
    return [ball.rotate(0, translate=(20 * index, 0), fillcolor="yellow") for index in range(10)]


def write_corpus(video_frames):
    """Write the files that EXPECTED_ID_BY_QUERY names to the working directory."""
    for directory in ("photos", "meetings", "notes"):
        Path(directory).mkdir()
    for shape, color in COLOR_BY_SHAPE.items():
        sample_media.make_image(shape, color).save(f"photos/{color} {shape}.png")
    write_speech(Path("meetings"))
    sample_media.write_recording(Path("meetings/ball.mkv"), frames=video_frames)
    Path("notes/loaf.txt").write_text(RECIPE)


def read_resampled_audio(path):
    """Return the samples of a 16-bit WAV file at 16 kHz, resampled independently of FFmpeg."""
    from scipy.signal import resample_poly

    with wave.open(path) as reader:
        samples = np.frombuffer(reader.readframes(-1), "<i2") / 2**15
        return resample_poly(samples, 16_000, reader.getframerate())


def test_media_search_finds_each_file_and_matches_the_reference(cli):
    video_frames = make_moving_ball_frames()
    write_corpus(video_frames)

    cli("export", MODEL, "-o", "gemma", "--max-tokens", 256)
    assert cli("ingest", "kb", "photos", "meetings", "notes", "--model", "gemma", "--json").json["stored"] == 7
    with vecpact.Index.open("kb") as index:
        for query, expected_id in EXPECTED_ID_BY_QUERY.items():
            first_hit, second_hit = index.search(query, k=2)
            print(f"\n{query}: {first_hit.id} {first_hit.score:.3f}, then {second_hit.id} {second_hit.score:.3f}")
            assert first_hit.id == expected_id
        inputs = [Media("photos/red circle.png"), Media("meetings/budget.wav"), Media("meetings/ball.mkv")]
        actual = index.embedder.embed(inputs).vectors

    video = {"array": np.stack(video_frames), "video_metadata": {"fps": 5, "duration": 2, "total_num_frames": 10}}
    audio = read_resampled_audio("meetings/budget.wav")
    reference_inputs = ["photos/red circle.png", {"audio": audio}, {"video": video}]
    expected = tiny_models.compute_reference_vectors(resolve_checkpoint(MODEL), reference_inputs)
    image_cosine, audio_cosine, video_cosine = (expected * actual).sum(axis=1)
    print(f"\ncosines to the reference: image {image_cosine:.7f}, audio {audio_cosine:.7f}, video {video_cosine:.7f}")
    assert image_cosine >= 0.9999
    assert video_cosine >= 0.9999
    assert audio_cosine >= 0.999  # the two sides use different resamplers

    cli("export", MODEL, "-o", "smaller", "--max-tokens", 256, "--image-tokens", 140)
    result = cli("search", "kb", "--image", "photos/red circle.png", "--model", "smaller", status=3)
    assert "image tokens: expected 280, got 140" in result.stderr
