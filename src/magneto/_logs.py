"""The loggers `magneto.<topic>`. They are quiet, whatever the root's level, until asked."""

from __future__ import annotations

import logging
import sys

from magneto._config import LOG_TOPICS, config


class _ToStderr(logging.Handler):
    """Looks the stream up each time, as notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(f"[{record.name}] {record.getMessage()}", file=sys.stderr)
        except Exception:
            self.handleError(record)


_handler = _ToStderr()
_before: dict[str, tuple[int, bool]] = {}  # of the topics that are shown: level and propagation

if (_parent := logging.getLogger("magneto")).level == logging.NOTSET:
    _parent.setLevel(logging.WARNING)


def logger(topic: str) -> logging.Logger:
    return logging.getLogger(f"magneto.{topic}")


def follow_config() -> None:
    """Shows the topics of `config.log`, and no longer those that have left it."""
    named = config.log.replace(",", " ").split()
    wanted = set(LOG_TOPICS if "all" in named else named)
    for topic in wanted ^ set(_before):
        log = logger(topic)
        if topic in wanted:
            _before.setdefault(topic, (log.level, log.propagate))
            log.addHandler(_handler)
            level, log.propagate = logging.DEBUG, False
        else:
            log.removeHandler(_handler)
            level, log.propagate = _before.pop(topic, (log.level, log.propagate))
        log.setLevel(level)
