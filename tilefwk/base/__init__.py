"""What every room needs: errors, limits, dtypes, the home folder, files and rounding."""
