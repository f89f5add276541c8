"""This package runs the cell `%%nbpar --loop`, by splitting a loop's body into two programs.

Iterations usually share state, so they can neither run in separate processes as they are, nor have
their results merged afterwards in a general way. Instead, the statements that touch this *carried*
state stay in the kernel, and all others go to the workers. The workers record the values that the
kernel's statements need in an *iteration log*, and the kernel *replays* the logs in order:

    the user's loop             a worker's program        the kernel's program
    for x in xs:                x = __item                for __read in __iterations:
        y = slow(x)             y = slow(x)
        results.append(y)       __record(y)                   results.append(__read())

Here `x` and `y` are *temporaries*: each iteration sets them before it reads them. The kernel
fetches only their last values.

The syntax only guides the split, since any call may change anything. What makes it safe is that
both sides take snapshots of the objects that they assume unchanged. If one does change, the loop
is split in another way or refused, or the rest of it runs in the kernel. The checks miss state inside
imported modules, files that C code opens, and some changes that one chunk both makes and reverts
(see docs/reference/loop.md).

A loop passes through `analysis` and `compile`, and is then run by `kernel` and `worker`. Workers
import part of this package, so this file imports nothing.
"""
