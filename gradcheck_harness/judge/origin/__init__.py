"""Finding the origin of a failure in the logs of two probed runs.

`pairing` matches the events of one rank's two logs. `evidence` explains the first pair that
differs, with the help of `writers`. `locate` chooses among the ranks.
"""
