"""These modules make pins, and look after a worker's held values. `transfer.held` has the design."""
