"""These modules run in the agent, the process that owns the workers on one host."""
