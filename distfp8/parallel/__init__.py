"""Process groups, collectives, and how a layer's tensors are spread over ranks."""
