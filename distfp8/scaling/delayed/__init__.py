"""Amax histories, and the scales that come from them."""
