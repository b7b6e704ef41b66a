"""What one process computes, in float64."""
