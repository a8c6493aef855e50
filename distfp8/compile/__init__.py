"""What the operators in compiled graphs are built from."""
