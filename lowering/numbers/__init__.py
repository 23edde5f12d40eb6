"""What one thread does to one element: integer and floating-point arithmetic, and conversions."""
