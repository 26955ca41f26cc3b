"""Scores of given tokens under a denoiser: `elbo` and `replay`, and the model calls that they share."""
