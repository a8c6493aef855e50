"""What the adapters for other people's training loops share. It imports none of their packages."""
