"""Function hashes, launch records, the blob layouts and the in-memory FunctionCache."""
