"""The page and the Chrome trace that tell of a program's compiles."""

from magneto._report.writing import collecting

__all__ = ["collecting"]
