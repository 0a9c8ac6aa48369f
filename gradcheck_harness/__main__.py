"""`python -m gradcheck_harness`."""

from .cli import main

main()
