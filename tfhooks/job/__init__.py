"""The two owners of state: a `Training` for a model's life, and a `Job` for one session."""
