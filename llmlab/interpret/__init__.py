"""Looking inside the model: its activations, the logit lens, and the geometry of its attention."""
