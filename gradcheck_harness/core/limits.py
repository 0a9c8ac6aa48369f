"""Sizes beyond which input is taken for a mistake and refused before any work is done."""

MAX_CONFIG_BYTES = 1_000_000
MAX_LOG_BYTES = 50_000_000
MAX_SHELL_STEPS = 50_000  # the statements, or as much other work, that reading a script may take
MAX_RANKS = 64
USUAL_RANKS = 8  # the most that a Megatron job is fitted to, unless more are asked for
MAX_LAYERS = 10_000  # of a Megatron job, before it is fitted
MAX_CASES = 200_000
MAX_COMBINATIONS = 100_000  # the pairs or triples that one `coverage` grid must cover
MAX_GRAPHS = 20_000  # layers in the stack × microbatches
MAX_STEPS = 100_000
MAX_LISTED_STEPS = 32  # a longer case's report has rows for only some of its steps
STEPS_IN_MEMORY = 4  # the most steps of one run whose whole tensors stay on the device
MAX_RECORDED_ELEMENTS = 20_000_000_000  # gradients and activations that one run keeps whole
MAX_SCRIPT_BYTES = 32 << 30  # the full tensors that a script's run keeps, for a tolerance
MEASURED_BYTES = 2 << 30  # the full tensors that a run keeps to measure a difference
MAX_LISTED_MODULES = 1000  # the modules around a failure's origin that a report shows
MAX_PLOTTED_LOSSES = 200  # the latest steps whose losses a report holds
MAX_PROBED_EVENTS = 200_000  # the calls and operations that one rank's probes log
WARM_UP_STEPS = 32  # the steps within which a script may undo its warm-up and start again
MAX_JOBS = 1024
DEFAULT_TIMEOUT = 300.0  # seconds for one case, or for each TIMED_STEPS of a longer one
TIMED_STEPS = 10
