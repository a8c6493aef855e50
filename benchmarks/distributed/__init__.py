"""Steps on two ranks, and the bytes that they send."""
