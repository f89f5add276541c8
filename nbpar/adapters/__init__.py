"""These modules hold what nbpar knows of other libraries' internals. README.md lists it all."""
