"""Run a user's own job script as `sbatch` would, and measure its nodes."""
