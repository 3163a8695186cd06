"""What a model caches, declared once, and the memory that holds it."""
