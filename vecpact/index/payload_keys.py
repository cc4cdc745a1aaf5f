"""The keys of the payload that vecpact stores with each point. They are part of the stored format."""

from typing import Final

DOCUMENT_ID: Final = "id"
SOURCE: Final = "source"  # the file that the document was read from, or ""
TITLE: Final = "title"
TEXT: Final = "text"  # the text of this chunk only
SPAN: Final = "span"  # the chunk's start and end offsets in the document's text
CHUNK_INDEX: Final = "chunk"
CHUNK_COUNT: Final = "chunks"
CONTENT_HASH: Final = "hash"  # of the document; null if the vector was computed outside the index
METADATA: Final = "metadata"
WRITE_TOKEN: Final = "write_token"  # a random value that changes with every write
MEDIA: Final = "media"  # describes the image or recording
MEDIA_DATA: Final = "media_data"  # the bytes of a media file, which searches do not fetch

PAGE: Final = "page"  # a key inside METADATA: the chunk's page number in a PDF
