"""Questions about any object that can be answered without running the user's code."""
