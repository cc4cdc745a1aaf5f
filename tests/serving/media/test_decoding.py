"""Decoding of media files in the formats that cameras and editors write."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from vecpact import InputError, Media
from vecpact.contract.records import MediaSettings
from vecpact.serving.media.decoding import decode_media, split_into_spans

from helpers.sample_media import make_chirp, make_image, make_video_frames, write_recording

# Decoding reads only the two rates.
SETTINGS = MediaSettings(
    sample_rate=16_000,
    frame_rate=1.0,
    image_tokens=0,
    image_pixels=0,
    frame_tokens=0,
    span_seconds=0,
    decoding="",
    features_hash="",
)
ROTATED_90_CLOCKWISE = 6  # a value of the EXIF orientation tag


def decode_spans(path, max_seconds=30):
    """Return each span of a file with its decoded content."""
    return [(span, decode_media(span, SETTINGS)) for span in split_into_spans(Media(path), max_seconds)]


def decode_single_span(path):
    ((_, content),) = decode_spans(path)
    return content


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATED_90_CLOCKWISE
    image.rotate(90, expand=True).save(path, exif=exif)


def save_with_transparent_background(image, path):
    make_image("triangle", "black", image.size, mode="RGBA", background=(0, 0, 0, 0)).save(path)


IMAGE_WRITERS = {
    "exif.png": save_with_exif_rotation,
    "EXIF.JPG": save_with_exif_rotation,
    "alpha.png": save_with_transparent_background,
    "alpha.gif": save_with_transparent_background,
    "gray.bmp": lambda image, path: image.convert("L").save(path),
    "cmyk.tiff": lambda image, path: image.convert("CMYK").save(path),
    "phone.heic": lambda image, path: image.save(path, quality=95),
    "web.webp": lambda image, path: image.save(path, lossless=True),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_image_is_decoded_as_a_viewer_displays_it(name, tmp_path):
    expected = make_image("triangle", "black")
    IMAGE_WRITERS[name](expected, tmp_path / name)

    actual = decode_single_span(tmp_path / name)
    assert actual.mode == "RGB"
    assert actual.size == expected.size
    assert np.abs(np.int16(actual) - np.int16(expected)).mean() < 1


def test_16_bit_grayscale_is_scaled_and_not_clipped(tmp_path):
    Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)).save(tmp_path / "a.png")
    assert decode_single_span(tmp_path / "a.png").getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("name", "sample_rate", "channel_count"),
    [("a.wav", 16_000, 1), ("a.wav", 44_100, 2), ("a.flac", 8000, 1), ("a.mp3", 48_000, 2), ("a.m4a", 44_100, 1)],
)
def test_audio_spans_concatenate_to_the_mono_original(name, sample_rate, channel_count, tmp_path):
    channels = np.tile(make_chirp(10, sample_rate), (channel_count, 1))
    spans = decode_spans(write_recording(tmp_path / name, channels, sample_rate), max_seconds=4)

    starts = [span.seconds[0] for span, _ in spans]
    ends = [span.seconds[1] for span, _ in spans]
    assert len(spans) == 3
    assert starts == [0, *ends[:-1]]
    assert ends[-1] == pytest.approx(10, abs=0.05)

    actual = np.concatenate([samples for _, samples in spans])
    expected = make_chirp(10)
    assert np.std(actual[:159_000] - expected[:159_000]) < 0.2 * np.std(expected)


def test_stereo_channels_are_averaged(tmp_path):
    samples = make_chirp(1)
    path = write_recording(tmp_path / "a.wav", [np.zeros_like(samples), samples])
    np.testing.assert_allclose(decode_single_span(path), samples / 2, atol=1e-6)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_video_gives_one_frame_per_second_and_then_its_audio(name, tmp_path):
    path = write_recording(tmp_path / name, make_chirp(8), frames=make_video_frames(40))
    spans = decode_spans(path, max_seconds=4.5)

    assert [span.modality for span, _ in spans] == ["video", "video", "audio", "audio"]
    red_values = np.concatenate([frames[:, 0, 0, 0] for _, frames in spans[:2]])
    np.testing.assert_array_equal(red_values, 20 * np.arange(8))


def test_display_rotation_of_a_video_is_applied(tmp_path):
    expected = make_image("triangle", "black", (64, 96))
    path = write_recording(tmp_path / "a.mp4", frames=[expected.rotate(90, expand=True)] * 5, rotation=-90)
    frames = decode_single_span(path)
    assert np.abs(np.int16(frames[0]) - np.int16(expected)).mean() < 3


def test_animated_gif_is_a_video(tmp_path):
    first_frame, *other_frames = make_video_frames(6)
    first_frame.save(tmp_path / "a.gif", append_images=other_frames, duration=500)

    ((span, frames),) = decode_spans(tmp_path / "a.gif")
    assert span.modality == "video"
    assert span.seconds == (0, 3)
    assert len(frames) == 3


def test_container_without_an_audio_track_is_refused_as_audio(tmp_path):
    path = write_recording(tmp_path / "a.mp4", frames=make_video_frames(5))
    with pytest.raises(InputError, match="contains no audio"):
        split_into_spans(Media(path, "audio"), 30)


def test_file_that_cannot_be_decoded_completely_is_refused_by_name(tmp_path):
    partial_path = tmp_path / "partial.png"
    make_image().save(partial_path)
    partial_path.write_bytes(partial_path.read_bytes()[:400])
    make_image().save(tmp_path / "pages.tiff", append_images=[make_image("square")])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    write_recording(tmp_path / "8k.mkv", frames=[Image.new("RGB", (7680, 4320))])
    (tmp_path / "empty.wav").touch()
    write_recording(tmp_path / "other.wav", make_chirp(1))
    (tmp_path / "playlist.mp3").write_text("ffconcat version 1.0\nfile other.wav\n")

    cause_by_name = {
        "partial.png": "truncated",
        "pages.tiff": "several pages",
        "huge.png": "64,000,000 pixels",
        "8k.mkv": "Scale it down",
        "empty.wav": "not readable",
        "playlist.mp3": "not readable",
    }
    for name, cause in cause_by_name.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            decode_spans(tmp_path / name)
