"""This package keeps what `%nbpar debug` needs to run a failed item again.

It must not keep the run's data alive, and it must call the function as it is by then. Both come
from remembering names in place of values (`latest`). Of an array or a frame, only the failed item's
own part is copied (`failed_items`).
"""
