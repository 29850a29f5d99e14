"""The arithmetic of a forward pass, as pure float32 functions."""
