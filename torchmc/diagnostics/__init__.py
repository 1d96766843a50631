"""What the draws say about their own reliability. Everything here sees only tensors."""
