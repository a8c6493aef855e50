"""The GPT, its split over the ranks, its gradients and its optimizer."""
