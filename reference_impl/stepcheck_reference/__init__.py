"""The reference continuous-batching scheduler."""
