"""Lookahead: the tokens of the plain run, in fewer model calls. docs/guides/lookahead.md has the argument.

Each call runs a sequence's true state beside a chain of drafted ones, each in a *lane* of a wider batch.
"""
