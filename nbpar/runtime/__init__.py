"""One scheduler, one worker loop, one launcher and one protocol, behind every entry point."""
