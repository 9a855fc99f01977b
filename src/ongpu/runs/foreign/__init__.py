"""Read jobs that ongpu did not start, which are named SITE:JOBID."""
