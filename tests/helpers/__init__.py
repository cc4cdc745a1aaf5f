"""Models, stores and servers that the tests share."""
