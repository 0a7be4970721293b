"""Fits copies of the user's Trainer, model and data, for a preview or a trial, and leaves the originals alone."""
