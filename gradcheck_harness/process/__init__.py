"""Running cases in worker processes, and running commands with the user's files protected."""
