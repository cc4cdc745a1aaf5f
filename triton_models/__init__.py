"""The Python models of a repository from `vecpact triton`. They run inside Triton, which may have numpy 1."""
