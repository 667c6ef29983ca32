"""The front doors for Triton, torch and vLLM. None of those is imported until it is used."""
