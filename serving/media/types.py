"""Images, audio and video as inputs. This module imports no decoder."""

from __future__ import annotations

import base64
import hashlib
import re
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import IO

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.vectors import Vectors
from vecpact.serving.integrity import hash_file
from vecpact.serving.preprocessing import encode_text

MODALITIES = ("image", "audio", "video")
MODALITY_BY_EXTENSION = {
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "heic", "heif"), "image"),
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff", "wma"), "audio"),
    **dict.fromkeys(("mp4", "m4v", "mov", "mkv", "webm", "avi", "ogv", "wmv"), "video"),
}
DATA_URL = re.compile(
    r"data:(?P<modality>image|audio|video)/[^,\s]{0,100};base64,(?P<data>[\w+/=]*+)"
    r"(?:#t=(?P<start>\d+\.?\d*),(?P<end>\d+\.?\d*))?",
    re.ASCII,
)
_MAX_END_SECONDS = 1e6


@dataclass(frozen=True)
class Media:
    """An image, an audio recording or a video.

    Attributes:
        source: The path of a file, or the file's bytes. A URL is refused.
        modality: "image", "audio" or "video". The default comes from the file's extension, so bytes need an explicit
            value. Use "audio" to select the soundtrack of a video.
        seconds: The start and end of a span of a recording. The default is the entire recording.
        caption: Text that is embedded before the media, into the same vector.
        expected_sha256: The hash that the content must still have, or None if it is not checked.

    Raises:
        InputError: If `source` is a URL, the modality is unknown, or `seconds` is not a valid span.
    """

    source: str | Path | bytes = field(repr=False)
    modality: str = ""
    seconds: tuple[float, float] | None = None
    caption: str = ""
    expected_sha256: str | None = None

    def __post_init__(self) -> None:
        encode_text(self.caption, "the caption")
        if not isinstance(self.source, str | Path | bytes) or "://" in self.name or self.name.startswith("data:"):
            raise InputError(
                f"the media source is {format_value(self.source)}, but it must be a file path or a file's bytes. "
                "URLs are not fetched."
            )

        if not self.modality and self.path:
            extension = self.path.suffix.removeprefix(".").lower()
            object.__setattr__(self, "modality", MODALITY_BY_EXTENSION.get(extension, ""))
        if self.modality not in MODALITIES:
            raise InputError(
                f"{self.name} has no known media type. Set its modality to one of {', '.join(MODALITIES)}."
            )

        if self.seconds is None:
            return
        if self.modality == "image" or not 0 <= self.seconds[0] < self.seconds[1] < _MAX_END_SECONDS:
            raise InputError(
                f"seconds is {format_value(self.seconds)}, which is not the start and end of a span in a recording. "
                "Correct it, or omit it."
            )

    @property
    def path(self) -> Path | None:
        """The file's path, or None if the source is bytes."""
        return None if isinstance(self.source, bytes) else Path(self.source)

    @property
    def name(self) -> str:
        """A description for error messages."""
        if isinstance(self.source, bytes):
            return f"the {self.modality or 'media'} data"
        return str(self.source)

    def get_size(self) -> int:
        """Return the size of the content in bytes.

        Raises:
            InputError: If the file does not exist.
        """
        if isinstance(self.source, bytes):
            return len(self.source)
        path = Path(self.source)
        if not path.is_file():
            raise InputError(f"{self.name} is missing or is not a file. Check the path, or restore the file.")
        return path.stat().st_size

    def compute_sha256(self) -> str:
        """Return the SHA-256 of the content as a hexadecimal string.

        Raises:
            InputError: If the file does not exist, or if the hash differs from `expected_sha256`.
        """
        if isinstance(self.source, bytes):
            sha256 = hashlib.sha256(self.source).hexdigest()
        else:
            path = Path(self.source).absolute()
            sha256 = _hash_file_version(path, self.get_size(), path.stat().st_ctime_ns)
        if self.expected_sha256 not in (None, sha256):
            raise InputError(f"{self.name} has changed since it was read. Restore the file, or ingest it again.")
        return sha256

    def open(self) -> IO[bytes]:
        """Open the content for reading."""
        if isinstance(self.source, bytes):
            return BytesIO(self.source)
        return Path(self.source).open("rb")

    def to_input(self) -> str:
        """Return the input string that NVIDIA NIM accepts: the caption, if any, followed by a data URL.

        A span is written as a media fragment, such as `#t=30,60`.
        """
        with self.open() as file:
            url = f"data:{self.modality}/*;base64,{base64.b64encode(file.read()).decode()}"
        if self.seconds:
            url += f"#t={self.seconds[0]:.6f},{self.seconds[1]:.6f}"
        return f"{self.caption} {url}" if self.caption else url

    @classmethod
    def from_input(cls, text: str, modality: str = "") -> Media:
        """Parse the format that `to_input` writes.

        Args:
            text: An optional caption followed by one base64 data URL.
            modality: Overrides the modality that the data URL states.

        Returns:
            Media whose source is the decoded bytes.

        Raises:
            InputError: If `text` does not end with a valid data URL.
        """
        match = DATA_URL.search(text)
        if not match or text[match.end() :].strip():
            raise InputError(
                f"{format_value(text)} does not end with one data URL such as data:image/png;base64,... "
                "Nothing is fetched. Send the file's bytes, or set the modality to text."
            )
        try:
            content = base64.b64decode(match["data"], validate=True)
        except ValueError:
            raise InputError("the data URL does not contain valid base64. Encode the file again.") from None

        seconds = (float(match["start"]), float(match["end"])) if match["start"] else None
        caption = text[: match.start()].strip()
        return cls(content, modality or match["modality"], seconds, caption)


@dataclass(frozen=True)
class MediaEmbedding:
    """The model's output for one image or one span of a recording.

    Attributes:
        vector: Shape (dimension,). It has not been validated.
        token_count: The number of tokens that the model read.
    """

    vector: Vectors
    token_count: int


@lru_cache(1024)
def _hash_file_version(path: Path, size: int, change_time_ns: int) -> str:
    """Hash a file once for all spans of a recording. `size` and `change_time_ns` are part of the cache key."""
    return hash_file(path)
