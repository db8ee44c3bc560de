"""Datasets: which worker gets which rows, and in what order."""
