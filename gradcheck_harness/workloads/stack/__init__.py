"""The `stack` workload: a built-in loop over TE's layers, plain torch layers or the user's."""
