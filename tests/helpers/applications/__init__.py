"""One small application for each Qdrant client library. None of them imports vecpact."""
