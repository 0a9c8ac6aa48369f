"""Investigating failures: shrinking, bisecting, diffing and naming known defects. No torch."""
