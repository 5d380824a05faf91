from unittest import mock

import pytest


@pytest.fixture
def reruns():
    """Counts the graphs that run again, uncompiled, in place of their compiled backward."""
    from magneto._backends.reruns import Snapshot

    with mock.patch.object(Snapshot, "run", autospec=True, side_effect=Snapshot.run) as run:
        yield run
