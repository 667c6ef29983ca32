"""What to do first: actions ranked by the time that each could save."""
