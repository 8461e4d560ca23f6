"""What would fail on a real TPU. `job.find_faults` is the way in.

`inspection` looks at the input and the spec while the graph is built, `hooks` at what the hooks
would fetch, `divergence` at the updates, `xla` at the device loop, and `memory` at its size.
"""
