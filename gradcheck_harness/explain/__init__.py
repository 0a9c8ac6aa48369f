"""From a red cell to a bug report: diagnosis, shrinking, release search and hunting."""
