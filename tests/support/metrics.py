"""Agreement between the ground truth and a result, both 1-D arrays."""

import numpy as np


def compute_kappa(changed, flagged):
    """Return Cohen's kappa."""
    expected_agreement = changed.mean() * flagged.mean() + (1 - changed.mean()) * (1 - flagged.mean())
    return (np.mean(changed == flagged) - expected_agreement) / (1 - expected_agreement)


def compute_f1(changed, flagged):
    """Return the F1 score."""
    return 2 * np.sum(changed & flagged) / (changed.sum() + flagged.sum())


def compute_auc(changed, scores):
    """Return the probability that a changed pixel scores higher than an unchanged one; ties count half."""
    unchanged_scores = np.sort(scores[~changed])
    mean_ranks = [
        np.searchsorted(unchanged_scores, scores[changed], side).mean() for side in ("left", "right")
    ]
    return np.mean(mean_ranks) / len(unchanged_scores)
