"""Generated images, audio and video for the tests."""

import av
import numpy as np
from PIL import Image, ImageDraw

AUDIO_CODEC_BY_SUFFIX = {".wav": "pcm_f32le", ".mp3": "mp3", ".flac": "flac", ".mkv": "pcm_f32le", ".opus": "libopus"}
AUDIO_FRAME_SAMPLES = 1024


def make_image(shape="circle", color="red", size=(320, 240), mode="RGB", background="white"):
    image = Image.new(mode, size, background)
    draw = ImageDraw.Draw(image)
    side = min(size)
    low = side // 8
    high = side * 7 // 8
    if shape == "triangle":
        draw.polygon([(side // 2, low), (low, high), (high, high)], color)
    elif shape == "circle":
        draw.ellipse([low, low, high, high], color)
    else:
        draw.rectangle([low, low, high, high], color)
    return image


def make_chirp(seconds, rate=16_000, start=200):
    """Return a tone that rises from `start` Hz, so that no two spans are alike."""
    times = np.arange(round(seconds * rate)) / rate
    return np.float32(0.3 * np.sin(2 * np.pi * (start + 40 * times) * times))


def make_video_frames(count, size=(96, 64)):
    """Return frames whose background in frame n has the red value 4n."""
    return [make_image("square", "blue", size, background=(4 * index, 200, 0)) for index in range(count)]


def write_recording(path, samples=None, rate=16_000, frames=(), fps=5, rotation=0):
    """Write a file in the format of its extension. `samples` has the shape (channels, samples) or (samples,)."""
    with av.open(str(path), "w") as container:
        # All streams must exist before the first packet is written.
        if frames:
            video_stream = _add_video_stream(container, frames[0].size, fps, rotation)
        if samples is not None:
            samples = np.atleast_2d(samples)
            layout = "mono" if len(samples) == 1 else "stereo"
            audio_stream = container.add_stream(AUDIO_CODEC_BY_SUFFIX.get(path.suffix, "aac"), rate, layout=layout)

        if frames:
            _write_video(container, video_stream, frames)
        if samples is not None:
            _write_audio(container, audio_stream, samples, rate, layout)
    return path


def _add_video_stream(container, size, fps, rotation):
    width, height = size
    lossless_options = {"qp": "0", "g": "7", "preset": "ultrafast"}
    stream = container.add_stream("libx264rgb", fps, options=lossless_options, width=width, height=height)
    stream.codec_context.pix_fmt = "rgb24"
    if rotation:
        stream.set_display_rotation(rotation)
    return stream


def _write_video(container, stream, images):
    for image in images:
        container.mux(stream.encode(av.VideoFrame.from_image(image)))
    container.mux(stream.encode())


def _write_audio(container, stream, samples, sample_rate, layout):
    for start in range(0, samples.shape[1], AUDIO_FRAME_SAMPLES):
        frame_samples = np.ascontiguousarray(samples[:, start : start + AUDIO_FRAME_SAMPLES])
        frame = av.AudioFrame.from_ndarray(frame_samples, "fltp", layout)
        frame.sample_rate = sample_rate
        frame.pts = start
        container.mux(stream.encode(frame))
    container.mux(stream.encode())
