"""This package keeps the identity of objects that compare by it.

One pickle keeps identity by itself. But a function's variables, its items and its results travel in
separate pickles, so ``town in closed`` would compare two copies of one town, and a returned town
would be no key of the notebook's dicts.

So each pickle for a worker ends with a table of such objects, which gives each a *key* at both ends
(`objects.numbering`). A later item refers to a captured object by its key (`outgoing`). A result
carries such an object in full, with its key and a digest of its state (`digests`). The kernel puts
its own object in that place if its digest is the same (`returning`). The kernel's object thus serves
as the baseline, and a run that returns no such object pays for no comparison.

These cases still make a copy:

- The object, or one that it holds, was changed by the worker, or by the notebook after it was sent.
- It is part of a changed object with a ``__setstate__`` method, which might alter its parts.
- It defines both ``__eq__`` and ``__hash__``, as tensors do.
- It reached the worker through a queue, in a pool's ``initargs``, or with an earlier chunk.
"""
