"""A vLLM server as an input: its script, its settings, its traffic and its recording."""
