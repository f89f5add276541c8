"""This package hides from the user's code that a worker hashes strings differently.

Each Python process draws a secret for its string hashes, and no setting can give a new process the
secret of one that is running. So ``hash("a")`` and the order of a set of strings differ between the
notebook and its workers. A warning would often be false, since most code that iterates over a set
does not depend on the order. Instead, the code gets the notebook's answers: `string_hash` gives it
the notebook's ``hash``, and `ordered_sets` gives a captured set the notebook's order.

What remains is the order of a set that is built or changed in a worker, and ``hash`` as libraries
call it.
"""
