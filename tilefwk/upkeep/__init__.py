"""Keeping the store sound: verifying, explaining misses, pruning and bundles."""
