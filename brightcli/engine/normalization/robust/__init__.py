"""Robust line fitting by iteratively reweighted least squares (IRLS).

The loop in `regression` takes four independent parts: a norm, an intensity binning, a scale estimator and
leverage weights.
"""
