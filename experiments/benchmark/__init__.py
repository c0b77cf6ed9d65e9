"""Times every verb and public call."""
