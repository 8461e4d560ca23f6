"""The finding `not_finite`: where a NaN or an infinity that reached the loss or a weight began.

`watch` follows a session, and `step` is what it knows of the graph. On a CPU or GPU, a `gate` keeps
what a failing step began with, and `replay` runs that step again. On a TPU, `probes` look at every
op. `account` puts the cause into words.
"""
