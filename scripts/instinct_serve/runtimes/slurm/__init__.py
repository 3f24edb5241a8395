"""Slurm and Apptainer behind the runtime seam. The host is a login node, which shares its files with the jobs."""
