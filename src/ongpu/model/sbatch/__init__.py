"""A user's own job script: its `#SBATCH` lines, and what they ask for."""
