"""The `stack` workload: our own loop over TE's layers, plain torch ones or the user's."""
