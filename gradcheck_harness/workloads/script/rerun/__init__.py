"""The eager run of a script that captures its graphs by hand.

Replaying the captured operations would repeat the graph's own mistakes. So this run lets each
capture happen, which creates the output tensors, and then runs the captured Python again in place
of each replay. docs/captured-by-hand.md states the rules that these modules follow.
"""
