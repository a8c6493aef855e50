"""What outlives a pass: cached FP8 weights, `main_grad`, and delayed weight gradients."""
