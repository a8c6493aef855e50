"""What runs before and beside the ranks: torchrun, and a watch on their processes."""
