"""Decodes media files with Pillow and FFmpeg to the pixels and samples that a viewer or player would present."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import IO

import av
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.records import MediaSettings
from vecpact.serving.media.types import Media

MAX_IMAGE_PIXELS = 64 * 10**6
MAX_FRAME_PIXELS = 4096 * 2304
MAX_HOURS = 24
MAX_SECONDS = MAX_HOURS * 3600

# Other formats can refer to further files or URLs, as a playlist does, or start a program, as EPS does.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_CONTAINER_OPTIONS = {
    "format_whitelist": "wav,flac,mp3,ogg,aac,aiff,asf,mov,matroska,avi,gif",
    "protocol_whitelist": "none",
}
_CAMERA_FORMATS = ("MPO", "HEIF")  # their additional frames are previews and depth maps

_DECODER_PREROLL_SECONDS = 1  # a decoder needs the packets before the first frame that is used
_RESAMPLER_PREROLL_SECONDS = 0.5
_RESAMPLER_POSTROLL_SECONDS = 0.1
_MAX_EXCESS_AUDIO_SECONDS = 2  # bounds the decoded samples if the timestamps do not advance
_MAX_TIMESTAMP_REWIND_SECONDS = 10
_DEFAULT_FRAME_SECONDS = 0.001  # for a video frame that states no duration
_TIMESTAMP_TOLERANCE_SECONDS = 1e-4

pillow_heif.register_heif_opener()


def split_into_spans(media: Media, max_seconds: float) -> list[Media]:
    """Split a recording into equal spans: first those of its video track, then those of its audio track.

    The entire file is decoded, so a corrupt file is detected here.

    Args:
        media: An image or a recording. An animated GIF counts as a video.
        max_seconds: The maximum duration of a span.

    Returns:
        The spans, or `[media]` for a still image.

    Raises:
        InputError: If the file is unreadable, exceeds a limit, or has no track of its modality.
    """
    if media.modality == "image":
        with _open_image(media) as image:
            is_animation = image.format == "GIF" and getattr(image, "is_animated", False)
            if not is_animation:
                _convert_to_rgb(image)
                return [media]

    track_modalities = ["audio"] if media.modality == "audio" else ["video", "audio"]
    spans = []
    for modality in track_modalities:
        spans += _split_track(replace(media, modality=modality), max_seconds)
    if not spans:
        raise InputError(f"{media.name} contains no {media.modality}. Check the file.")
    return spans


def decode_media(media: Media, settings: MediaSettings) -> Image.Image | NDArray[np.float32] | NDArray[np.uint8]:
    """Decode one image or one span of a recording.

    Args:
        media: An image, or a recording whose `seconds` is set.
        settings: The sample rate and frame rate to decode at.

    Returns:
        An RGB image, mono audio samples, or video frames of shape (frames, height, width, 3).

    Raises:
        InputError: If the file is unreadable or exceeds a limit.
    """
    if media.seconds is None:
        with _open_image(media) as image:
            return _convert_to_rgb(image)
    if media.modality == "audio":
        return _decode_audio(media, *media.seconds, settings.sample_rate)
    return _decode_video(media, *media.seconds, settings.frame_rate)


@contextmanager
def _open_for_decoding(media: Media) -> Iterator[IO[bytes]]:
    """Open the content, and convert any exception in the block to an InputError that names the file."""
    try:
        with media.open() as file:
            yield file
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{media.name} exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # decoders raise almost any exception type for corrupt input
        if isinstance(error, UnidentifiedImageError):
            cause = "unknown format"
        else:
            cause = getattr(error, "strerror", None) or str(error)
        raise InputError(
            f"{media.name} is not readable as {media.modality} ({format_value(cause)}). Repair it, or save it again."
        ) from error


@contextmanager
def _open_image(media: Media) -> Iterator[Image.Image]:
    with _open_for_decoding(media) as file:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns about large images, which are checked below
            image = Image.open(file, formats=_IMAGE_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        yield image


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, reduce to 8 bits per channel, and composite transparent pixels onto white."""
    if getattr(image, "n_frames", 1) > 1 and image.format not in _CAMERA_FORMATS:
        raise ValueError("several pages or frames; only one would be embedded")

    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):  # Pillow's own conversion would clip the values to white
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    elif upright.mode in ("I", "F"):
        raise ValueError("32-bit values, whose range is unknown")

    if upright.has_transparency_data:
        background = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(background, upright.convert("RGBA"))
    return upright.convert("RGB")


def _split_track(track: Media, max_seconds: float) -> list[Media]:
    milliseconds = _measure_milliseconds(track)
    if not milliseconds:
        return []
    span_count = math.ceil(milliseconds / int(1000 * max_seconds))
    boundaries = [milliseconds * index // span_count / 1000 for index in range(span_count + 1)]
    return [replace(track, seconds=seconds) for seconds in pairwise(boundaries)]


def _iter_frames[Frame: (av.AudioFrame, av.VideoFrame)](
    media: Media, frame_type: type[Frame], start_seconds: float = 0
) -> Iterator[tuple[float, Frame]]:
    """Yield each frame of the track with its timestamp in seconds, beginning before `start_seconds`.

    Exceptions that the consumer raises do not pass through this generator, so it does not convert them.
    """
    with _open_for_decoding(media) as file, av.open(file, "r", container_options=_CONTAINER_OPTIONS) as container:
        stream = container.streams.best("audio" if frame_type is av.AudioFrame else "video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            return
        if isinstance(stream, av.VideoStream):
            _limit_frame_size(media, stream)

        origin_seconds = (container.start_time or 0) / av.time_base
        if start_seconds > _DECODER_PREROLL_SECONDS:
            seek_seconds = origin_seconds + start_seconds - _DECODER_PREROLL_SECONDS
            container.seek(int(seek_seconds / stream.time_base), stream=stream)

        is_too_long = (container.duration or 0) / av.time_base > MAX_SECONDS
        for frame in container.decode(stream):
            if not isinstance(frame, frame_type) or frame.time is None:
                raise ValueError("a frame has no timestamp")
            timestamp = frame.time - origin_seconds
            if is_too_long or timestamp > MAX_SECONDS:
                raise InputError(f"{media.name} exceeds the limit of {MAX_HOURS} hours. Split it.")
            yield timestamp, frame


def _limit_frame_size(media: Media, stream: av.VideoStream) -> None:
    if stream.codec_context.width * stream.codec_context.height > MAX_FRAME_PIXELS:
        raise InputError(f"{media.name} has frames of more than {MAX_FRAME_PIXELS:,} pixels. Scale it down to 4K.")
    # The frame size can change within a stream, so the decoder enforces a limit too.
    stream.codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}


def _measure_milliseconds(track: Media) -> int:
    """Measure the duration from the frames, because the duration in a header can be an estimate."""
    seconds = _measure_audio_seconds(track) if track.modality == "audio" else _measure_video_seconds(track)
    return math.ceil(round(1000 * seconds, 3))


def _measure_audio_seconds(track: Media) -> float:
    end_seconds = 0.0
    decoded_seconds = 0.0
    sample_formats = set()
    for timestamp, frame in _iter_frames(track, av.AudioFrame):
        sample_formats.add((frame.sample_rate, frame.format.name, frame.layout.name))
        if len(sample_formats) > 1 or timestamp < end_seconds - _MAX_TIMESTAMP_REWIND_SECONDS:
            raise _build_concatenation_error(track)

        frame_seconds = frame.samples / frame.sample_rate
        decoded_seconds += frame_seconds
        end_seconds = max(end_seconds, timestamp + frame_seconds)
        if decoded_seconds > 1.01 * end_seconds + 1:  # more audio than the timestamps cover, by over 1% and 1 s
            raise _build_concatenation_error(track)
    return end_seconds


def _measure_video_seconds(track: Media) -> float:
    end_seconds = 0.0
    for timestamp, frame in _iter_frames(track, av.VideoFrame):
        if timestamp < end_seconds - _MAX_TIMESTAMP_REWIND_SECONDS:
            raise _build_concatenation_error(track)
        frame_seconds = float((frame.duration or 0) * (frame.time_base or 0)) or _DEFAULT_FRAME_SECONDS
        end_seconds = max(end_seconds, timestamp + frame_seconds)
    return end_seconds


def _build_concatenation_error(track: Media) -> InputError:
    return InputError(f"{track.name} appears to be several concatenated recordings. Encode it again as one recording.")


def _decode_audio(media: Media, start_seconds: float, end_seconds: float, sample_rate: int) -> NDArray[np.float32]:
    resampler = av.AudioResampler("fltp", rate=sample_rate)
    max_sample_count = (end_seconds - start_seconds + _MAX_EXCESS_AUDIO_SECONDS) * sample_rate
    sample_count = 0.0
    first_timestamp = None
    resampled_frames = []
    with _open_for_decoding(media):  # converts the resampler's exceptions too
        for timestamp, frame in _iter_frames(media, av.AudioFrame, start_seconds):
            if timestamp > end_seconds + _RESAMPLER_POSTROLL_SECONDS or sample_count > max_sample_count:
                break
            if timestamp + frame.samples / frame.sample_rate > start_seconds - _RESAMPLER_PREROLL_SECONDS:
                if first_timestamp is None:
                    first_timestamp = timestamp
                sample_count += frame.samples * sample_rate / frame.sample_rate
                resampled_frames += resampler.resample(frame)
        resampled_frames += resampler.resample(None)

    # The channels are averaged here, because FFmpeg's own downmix would make stereo louder than mono.
    mono_frames = [frame.to_ndarray().mean(axis=0) for frame in resampled_frames]
    samples: NDArray[np.float32] = np.concatenate([np.empty(0, np.float32), *mono_frames])

    offset_seconds = first_timestamp or 0
    start_index = max(0, round((start_seconds - offset_seconds) * sample_rate))
    end_index = max(0, round((end_seconds - offset_seconds) * sample_rate))
    samples = np.nan_to_num(samples[start_index:end_index], posinf=0, neginf=0)  # silence, as in a player

    # A gap in the track is silence, and the model needs at least a tenth of a second.
    min_sample_count = sample_rate // 10
    return np.pad(samples, (0, max(0, min_sample_count - len(samples))))


def _decode_video(media: Media, start_seconds: float, end_seconds: float, frame_rate: float) -> NDArray[np.uint8]:
    frames = _sample_video_frames(media, start_seconds, end_seconds, frame_rate)
    first_frame = frames[0]
    pixels = [frame.to_ndarray(format="rgb24", width=first_frame.width, height=first_frame.height) for frame in frames]
    quarter_turns = round(first_frame.rotation / 90)
    return np.ascontiguousarray(np.rot90(np.stack(pixels), quarter_turns, (1, 2)), np.uint8)


def _sample_video_frames(
    media: Media, start_seconds: float, end_seconds: float, frame_rate: float
) -> list[av.VideoFrame]:
    """Return the frame that is displayed at each multiple of 1 / `frame_rate` seconds after `start_seconds`."""
    frame_count = max(1, int(round((end_seconds - start_seconds) * frame_rate, 3)))
    frames: list[av.VideoFrame] = []
    previous_frame = None
    for timestamp, frame in _iter_frames(media, av.VideoFrame, start_seconds):
        while timestamp > start_seconds + len(frames) / frame_rate + _TIMESTAMP_TOLERANCE_SECONDS:
            frames.append(previous_frame or frame)
            if len(frames) == frame_count:
                return frames
        previous_frame = frame

    if previous_frame is None:
        raise InputError(f"{media.name} contains no video in the requested span. Check the file and the span.")
    return frames + [previous_frame] * (frame_count - len(frames))
