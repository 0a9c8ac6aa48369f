"""Recording two runs of any workload, comparing them, and saying what went wrong."""
