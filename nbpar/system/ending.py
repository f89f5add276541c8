"""This module has the rule by which a launcher ends a child, which is the same on every system.

A child that is waiting for a message is healthy. Its channel is closed, and it gets `GRACE_SECONDS`
to exit as any Python program does. A child that is doing anything else may never listen again, so
it is killed at once. The child says which it is, in the last reserved byte of its page.
"""

from .launch import PAGE_RESERVED

GRACE_SECONDS = 5.0
#: The byte at this position of a child's page is 1 while the child waits, and while it exits.
WAITING_AT = PAGE_RESERVED - 1
