"""Changes that a user asks for by name: another opset, a free batch, a part of a model."""
