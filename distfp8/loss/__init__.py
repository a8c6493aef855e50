"""Cross-entropy over a vocabulary that is split over ranks."""
