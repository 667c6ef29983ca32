"""From a Hugging Face config.json to the kernels of its prefill and decode steps."""
