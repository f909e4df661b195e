"""Hugging Face's libraries in a TorchTrainer: see `transformers`. Accelerate needs no adapter."""
