"""GPU code, and the step that compiles it ahead of time. Imports Triton, never torch."""
