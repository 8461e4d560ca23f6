"""Stopping at the right time, and keeping the best checkpoint.

`patience` is the rule. `rounds` is the loop that trains and evaluates in turns, which `loop` makes
public, and its `scoreboard` applies the rule to the history and keeps the `best`. `hook` applies
the rule within any session, to training or to the `evaluations` in event files, and `agreement`
tells the other workers.
"""
