"""Plots of a fit, and the HTML report. Only drawing requires matplotlib."""
