"""Which Python is running, and whether its bytecode is known. Importable on any Python."""

import sys

VERSION = (sys.version_info[0], sys.version_info[1])
OLDEST = (3, 11)
NEWEST = (3, 15)
SUPPORTED: bool = sys.implementation.name == "cpython" and OLDEST <= VERSION <= NEWEST
