"""This folder gives workers what the user has set up inside libraries.

A worker imports each library afresh, so it lacks ``mp.dps = 50`` or ``gym.register(...)``. Running
such statements again would be wrong, since one might delete a file. A list of known settings would
never be complete. Copying all of a library's state would be slow, and would copy its open handles.
So nbpar finds the small part that the user's statements can have changed, and copies that.

1. `effects` finds the statements in the cells that are run for their effect, and `targets`
   keeps those that act on a library. `verbs` says from a function's name what it probably does.
2. For a call, `reach` reads the library's code to find the variables that it can change.
3. A `snapshot` describes those `places` in the kernel, and a `watch` notices when they change.
4. When a worker has imported the library, `edits` compares its own variables with the description.
   The worker asks the kernel for the values that differ, and stores them.

`plugins` finds the imports that register something with another library. `tracker` is the kernel's
side of all this, and `applier` is the worker's. `worker_changes` looks the other way, for the
settings that a run has changed in a worker.

Holes remain. State that is kept in C cannot be seen. `known` has getters and setters for popular
libraries, and any other statement that seems to set such state gets a warning. A change is missed
without a warning if it is made deep inside a call whose name does not suggest a setting.
"""
