from .generation import generate_pipeline as generate_pipeline
