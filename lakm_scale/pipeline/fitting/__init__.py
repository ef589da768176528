"""Validate, plan and run a fit."""
