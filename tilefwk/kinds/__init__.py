"""Op kinds: one folder each, behind the template protocol and the registry."""
