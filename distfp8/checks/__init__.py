"""Comparisons across ranks, so that a wrong set-up neither hangs nor trains on."""
