"""These modules make pins, and keep the workers' held values up to date. `transfer.held` has the design."""
