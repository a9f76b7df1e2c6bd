"""The commands as Python functions. Each joins the packages below it, and does little else."""
