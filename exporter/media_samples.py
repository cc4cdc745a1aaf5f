"""The synthetic image, sound and video that a bundle's media probes are computed from."""

import wave
from io import BytesIO

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vecpact.serving.media.types import Media

_FRAME_WIDTH = 64
_FRAME_HEIGHT = 48
_FRAME_COUNT = 4
_ENCODED_FRAMES_PER_SAMPLED_FRAME = 2
_AUDIO_SAMPLE_RATE = 8000
_AUDIO_SECONDS = 0.5
_CAPTION = "A made-up sample."


def generate_media_samples(frame_rate: float) -> list[Media]:
    """Return an image, a captioned sound and a video.

    Their vectors depend on the contract's settings for resizing, resampling, frame selection and caption order.

    Args:
        frame_rate: The number of frames per second that the contract samples from a video.
    """
    frames = [_draw_frame(index) for index in range(_FRAME_COUNT)]
    sampled_frame_count = _FRAME_COUNT // _ENCODED_FRAMES_PER_SAMPLED_FRAME
    video_seconds = round(sampled_frame_count / frame_rate + 1e-6, 6)  # rounded up to a microsecond
    return [
        Media(_encode_png(frames[0]), "image"),
        Media(_generate_wav(), "audio", (0, _AUDIO_SECONDS), _CAPTION),
        Media(_encode_video(frames, frame_rate), "video", (0, video_seconds)),
    ]


def _draw_frame(index: int) -> NDArray[np.uint8]:
    """Draw a green circle, which moves to the right with `index`, on a red and blue gradient."""
    rows, columns = np.mgrid[:_FRAME_HEIGHT, :_FRAME_WIDTH]
    center_column = 14 + 12 * index
    is_in_circle = np.hypot(columns - center_column, rows - _FRAME_HEIGHT // 2) < 11

    red = 4 * columns
    green = np.where(is_in_circle, 255, 0)
    blue = 5 * rows
    return np.stack([red, green, blue], axis=2).astype(np.uint8)


def _encode_png(pixels: NDArray[np.uint8]) -> bytes:
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def _generate_wav() -> bytes:
    """Return a rising tone with noise, as mono 16-bit PCM."""
    times = np.arange(int(_AUDIO_SAMPLE_RATE * _AUDIO_SECONDS)) / _AUDIO_SAMPLE_RATE
    tone = 9000 * np.sin(2 * np.pi * (300 + 2500 * times) * times)
    noise = np.random.default_rng(0).normal(0, 300, len(times))

    buffer = BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(2)
        writer.setframerate(_AUDIO_SAMPLE_RATE)
        writer.writeframes((tone + noise).astype("<i2").tobytes())
    return buffer.getvalue()


def _encode_video(frames: list[NDArray[np.uint8]], frame_rate: float) -> bytes:
    """Return a lossless video that has more frames per second than `frame_rate`."""
    buffer = BytesIO()
    with av.open(buffer, "w", "matroska") as container:
        stream = container.add_stream("ffv1", width=_FRAME_WIDTH, height=_FRAME_HEIGHT, pix_fmt="bgr0")
        assert isinstance(stream, av.VideoStream)
        ticks_per_second = stream.codec_context.framerate
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(index * ticks_per_second / frame_rate / _ENCODED_FRAMES_PER_SAMPLED_FRAME)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())  # flushes the encoder
    return buffer.getvalue()
