"""From a red cell to a bug report: shrinking, release search and hunting. Imports no torch."""
