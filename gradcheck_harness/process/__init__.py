"""Many cases: worker processes, the journal, shards."""
