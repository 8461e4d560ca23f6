"""Runs a user's script as `python` would, and takes part in the calls that it makes."""
