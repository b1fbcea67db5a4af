"""Readers of labelled datasets, for training and evaluation."""
