"""Sizes beyond which input is taken for a mistake and refused before any work is done."""

MAX_CONFIG_BYTES = 1_000_000
MAX_CASES = 200_000
MAX_COMBINATIONS = 100_000  # the pairs or triples that one `coverage` grid must cover
MAX_GRAPHS = 20_000  # layers in the stack × microbatches
MAX_STEPS = 100_000
MAX_LISTED_STEPS = 32  # a longer case's report has rows for a choice of its steps
STEPS_IN_MEMORY = 4  # the most steps of one run whose whole tensors stay on the device
MAX_RECORDED_ELEMENTS = 20_000_000_000  # gradients and activations that one run keeps whole
MAX_JOBS = 1024
DEFAULT_TIMEOUT = 300.0  # seconds for one case, or for each TIMED_STEPS of a longer one
TIMED_STEPS = 10
