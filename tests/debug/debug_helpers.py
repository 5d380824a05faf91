import contextlib
import warnings

import magneto


@contextlib.contextmanager
def messages():
    """Gives a list, which holds Magneto's warnings once the block has ended."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if each.category is magneto.MagnetoWarning]
