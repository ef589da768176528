"""Fit, predict, plan, save, report and export, without scikit-learn."""
