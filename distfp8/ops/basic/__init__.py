"""The basic ops, one kind a file. Import them from `distfp8.ops`."""
