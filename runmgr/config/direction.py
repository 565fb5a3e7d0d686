"""Whether less or more of a metric is better, as far as its name says."""

import re

_WORDS = {
    "min": "loss error err nll ppl perplexity bpc bpb mse rmse mae mape wer cer fid kid lpips ece",
    "max": "acc accuracy f1 precision recall auc auroc auprc ap map iou miou dice bleu rouge "
    "meteor chrf cider psnr ssim ndcg mrr r2 reward return",
}


def direction(metric: str) -> str | None:
    """`min` or `max`. None if the name has no known word, or words of both kinds."""
    words = set(re.findall("f1|r2|[a-z]+", re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", metric).lower()))
    found = [mode for mode, known in _WORDS.items() if not words.isdisjoint(known.split())]
    return found[0] if len(found) == 1 and words.isdisjoint({"neg", "negative"}) else None
