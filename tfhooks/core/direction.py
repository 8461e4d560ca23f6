"""Whether a metric should be low or high, where its name tells."""

from __future__ import annotations

import re

_WORDS = {
    "min": "loss losses error errors err perplexity ppl nll xent crossentropy logloss mse rmse mae "
    "mape wer cer",
    "max": "accuracy acc auc auroc auprc f1 fscore precision recall bleu rouge rougel meteor ndcg "
    "mrr iou miou corr correlation corrcoef pearson spearman matthews mcc psnr ssim mfu",
}
_PHRASES = {"cross entropy": "min", "exact match": "max", "per sec": "max"}
_REVERSING = {"neg", "negative", "minus", "inv", "inverse"}


def direction_of(name: str) -> str | None:
    """Returns "min", "max", or None if the name does not tell or contradicts itself.

    >>> [direction_of(name) for name in ("masked_lm_loss", "top5Accuracy", "neg_log_loss", "flat")]
    ['min', 'max', None, None]
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"f1|[a-z]+", spaced)
    found = {mode for mode, known in _WORDS.items() if not set(known.split()).isdisjoint(words)}
    found |= {mode for phrase, mode in _PHRASES.items() if f" {phrase} " in f" {' '.join(words)} "}
    return found.pop() if len(found) == 1 and _REVERSING.isdisjoint(words) else None
