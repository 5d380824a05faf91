"""How many traces are kept. Past a limit, the code in question runs natively."""

PATIENT_RECORDINGS = 8  # at one site, after which a value that keeps changing causes a break
SEGMENTS = 256  # at one site, for all the callables that share it
SITES = 2000  # in one program
IDLE_SEGMENTS = 1000  # in a row, with no graph
CHOSEN_SIZES = 8  # of one graph, that get kernels of their own
STORED_MISSES = 16  # of one segment on disk, after which it is no longer tried
COMPARED_SEGMENTS = 4  # on a miss, to find what changed
WEIGHT_BACKUP_BYTES = 1 << 30  # of what a training step writes, saved before new kernels first run
