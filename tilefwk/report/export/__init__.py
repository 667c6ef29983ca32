"""Results in the forms that people apply. Each format is a function from kernels to text."""
