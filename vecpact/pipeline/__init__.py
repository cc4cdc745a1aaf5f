"""Fine-tuning of an embedding model: the sdg, prep and train stages, and tune, which runs them all."""
