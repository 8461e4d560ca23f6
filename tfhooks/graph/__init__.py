"""Questions about a graph: ancestors, updates, the batch, and the line that made an op."""
