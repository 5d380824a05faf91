"""How much one recording may do. Past a limit, the code in question runs natively."""

IDLE_OPERATIONS = 40_000  # Python operations in a loop with no tensor work
IDLE_OPERATIONS_IN_CALLS = 60_000  # the same for recursion, which has no loop to blame
GRAPH_NODES = 50_000
OPERATIONS = 3_000_000  # in one segment
INLINE_DEPTH = 250
CONTAINER_LENGTH = 10_000  # of an outside container that is read whole
DRAWN_ITEMS = 256  # of a list that `random` chooses from, or gives
LISTED_ELEMENTS = 256  # of a `tolist()` that stays in the trace
