import numpy as np
import pytest
from scipy import stats

from tests.support.metrics import compute_auc, compute_f1, compute_kappa


def test_kappa_and_f1_match_known_values():
    changed, flagged = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [20, 5, 10, 15], axis=1) > 0
    assert compute_kappa(changed, flagged) == pytest.approx(0.4)
    assert compute_f1(changed, flagged) == pytest.approx(40 / 55)


def test_auc_is_the_mann_whitney_statistic():
    rng = np.random.default_rng(0)
    changed = rng.random(200) < 0.3
    scores = rng.poisson(2 + changed)
    u_statistic = stats.mannwhitneyu(scores[changed], scores[~changed]).statistic
    assert compute_auc(changed, scores) == pytest.approx(u_statistic / changed.sum() / (~changed).sum())
