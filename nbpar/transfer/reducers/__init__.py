"""The functions that tell the pickler how to send each kind of object."""
