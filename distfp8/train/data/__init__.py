"""Token and text files, and the batches drawn from them."""
