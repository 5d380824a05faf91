"""What users touch. Torch, the backends and the runtime are imported only on first use."""
