"""The code that runs inside each Python process of a script, to find and record its training."""
