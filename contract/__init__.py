"""The contract of an embedding space, and the checks of vectors against it. This package needs only numpy."""
