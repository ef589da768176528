"""Stages that lower the cost of given centers: Lloyd steps, annealing, local search and full passes."""
