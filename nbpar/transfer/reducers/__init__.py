"""The reducers tell the pickler how to send each kind of object, and rebuild it on arrival."""
