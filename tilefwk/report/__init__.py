"""Tables, explanations and exports."""
