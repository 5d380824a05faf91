"""Makes a segment's guards cheap: once they have passed, it only has to notice change."""

from magneto._guards.replayer import Replayer

__all__ = ["Replayer"]
