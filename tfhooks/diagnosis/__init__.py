"""The findings. `rule.py` says what a kind is, `kinds.py` lists them, and each has a file."""
