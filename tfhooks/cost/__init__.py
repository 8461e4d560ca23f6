"""A step's FLOPs and memory, from its graph.

`walk` flattens the graph into ops with shapes, `step` picks those of one step, `rules` prices
each, `layers` finds its layer, and `tally` adds them up for the `report`. `buffers` finds how
long each tensor of that step lives, and `memory` their peak for the `memory_report`. For an
Estimator, `batches` finds the sizes that its graph leaves open, and `estimators` counts for them.
"""

from tfhooks.cost.count import count_flops
from tfhooks.cost.estimators import count_estimator_flops

__all__ = ["count_estimator_flops", "count_flops"]
