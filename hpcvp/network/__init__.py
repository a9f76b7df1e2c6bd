"""The networks' inputs and outputs, and inference."""
