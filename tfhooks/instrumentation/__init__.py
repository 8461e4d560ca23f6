"""Makes someone else's `model_fn` report.

`wrapper` calls it, and `report` adds `hooks` to its spec. `stock_hooks` and `summaries` find what
it already logs, which a `takeover` gets out of the step. `values`, `optimizers` and `batches` find
the rest.
"""

from tfhooks.instrumentation.wrapper import instrument

__all__ = ["instrument"]
